#include "model/files/folder.h"

#include <string>

#include "base/strings.h"

namespace lockstep {
namespace {

// compressed-tensors' settings for some of the matrices.
void check_group(const Field& group) {
  const Field weights = group["weights"];
  weights["type"].expect(R"("float")");
  weights["symmetric"].expect("true");
  // The tensors say the first of these again, and the rest record how the scales were found.
  weights.ignore({"num_bits", "group_size", "strategy", "block_structure", "scale_dtype", "zp_dtype", "dynamic",
                  "actorder", "observer", "observer_kwargs"});
  group.ignore({"targets", "format", "input_activations", "output_activations"});
}

}  // namespace

void check_quantization_config(const Field& settings) {
  const std::string method = settings["quant_method"].string_or("fp8");
  if (method != "fp8" && !method.starts_with("modelopt") && method != "compressed-tensors") {
    settings["quant_method"].refuse("\"{}\" is not supported; FP8, NVFP4 and GGUF files are", method);
  }
  const std::string stated = settings["quant_algo"].string_or("FP8");
  if (const std::string name = to_lower(stated); !name.starts_with("fp8") && !name.ends_with("nvfp4") &&
                                                 !name.ends_with("nvfp4_fp8") && name != "mixed_precision") {
    settings["quant_algo"].refuse("\"{}\" is not supported; FP8 and NVFP4 are", stated);
  }
  settings["fmt"].expect(R"("e4m3")");
  settings["weight_block_size"].expect("[128, 128]");
  settings["expert_dtype"].expect(R"("fp8")");
  settings["has_zero_point"].expect("false");
  settings["pre_quant_scale"].expect("false");
  const Field groups = settings["config_groups"];
  for (const auto& [name, group] : groups.members()) check_group(group);
  // Dense storage holds a sparse matrix's zeros.
  const Field sparsity = settings["sparsity_config"];
  sparsity["format"].expect(R"("dense")");
  sparsity.ignore({"*"});

  // Which matrices are quantised, and how.
  settings.ignore({"format", "group_size", "scale_fmt", "quantized_layers", "ignore", "ignored_layers",
                   "exclude_modules", "modules_to_convert", "modules_to_not_convert"});
  // Activations and the cache, whose scales are computed and never read.
  settings.ignore({"activation_scheme", "kv_cache_*"});
  // Records, and a hint for transformers' loader.
  settings.ignore(
      {"producer", "quant_library", "version", "quantization_status", "global_compression_ratio", "dequantize"});
}

void check_modelopt_config(const Field& file) {
  check_quantization_config(file.has("quantization") ? file["quantization"] : file);
  file.ignore({"producer"});
  file.refuse_unknown_keys();
}

}  // namespace lockstep
