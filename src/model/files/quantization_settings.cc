#include "model/files/quantization_settings.h"

#include <string>

#include "base/strings.h"

namespace lockstep {
namespace {

// compressed-tensors' settings for some of the matrices.
void check_group(const Config& group) {
  const Config weights = group.child("weights");
  weights.expect("type", R"("float")");
  weights.expect("symmetric", "true");
  // The tensors say the first of these again, and the rest record how the scales were found.
  weights.ignore({"num_bits", "group_size", "strategy", "block_structure", "scale_dtype", "zp_dtype", "dynamic",
                  "actorder", "observer", "observer_kwargs"});
  group.ignore({"targets", "format", "input_activations", "output_activations"});
}

}  // namespace

void check_quantization_config(const Config& settings) {
  const std::string method = settings.text("quant_method", "fp8");
  if (method != "fp8" && !method.starts_with("modelopt") && method != "compressed-tensors") {
    settings.refuse("the quantization method \"{}\" is not supported; FP8, NVFP4 and GGUF files are", method);
  }
  const std::string stated = settings.text("quant_algo", "FP8");
  if (const std::string name = to_lower(stated); !name.starts_with("fp8") && !name.ends_with("nvfp4") &&
                                                 !name.ends_with("nvfp4_fp8") && name != "mixed_precision") {
    settings.refuse("the \"quant_algo\" \"{}\" is not supported; FP8 and NVFP4 are", stated);
  }
  settings.expect("fmt", R"("e4m3")");
  settings.expect("weight_block_size", "[128, 128]");
  settings.expect("expert_dtype", R"("fp8")");
  settings.expect("has_zero_point", "false");
  settings.expect("pre_quant_scale", "false");
  const Config groups = settings.child("config_groups");
  for (const std::string& name : groups.keys()) check_group(groups.child(name));
  // Dense storage holds a sparse matrix's zeros.
  const Config sparsity = settings.child("sparsity_config");
  sparsity.expect("format", R"("dense")");
  sparsity.ignore({"*"});

  // Which matrices are quantised, and how.
  settings.ignore({"format", "group_size", "scale_fmt", "quantized_layers", "ignore", "ignored_layers",
                   "exclude_modules", "modules_to_convert", "modules_to_not_convert"});
  // Activations and the cache, which are the user's to quantise.
  settings.ignore({"activation_scheme", "kv_cache_*"});
  // Records, and a hint for transformers' loader.
  settings.ignore(
      {"producer", "quant_library", "version", "quantization_status", "global_compression_ratio", "dequantize"});
}

void check_modelopt_config(const Config& file) {
  check_quantization_config(file.has("quantization") ? file.child("quantization") : file);
  file.ignore({"producer"});
  file.refuse_unknown_keys();
}

}  // namespace lockstep
