#include "model/files/folder.h"

#include <nlohmann/json.hpp>
#include <string>

#include "base/strings.h"
#include "model/files/packed_matrices.h"

namespace lockstep {
namespace {

// compressed-tensors' settings for some of the matrices.
void check_group(const Field& group) {
  const Field weights = group["weights"];
  if (weights["type"].string_or("float") == "int") {
    weights.ignore({"symmetric"});
    if (weights["strategy"].string_or("") == "block")
      weights["strategy"].refuse("\"block\" is not supported for integers");
    if (!weights["num_bits"].is_among("[4, 8]")) weights["num_bits"].refuse("must be 4 or 8");
  } else {
    weights["type"].expect(R"("float")");
    weights["symmetric"].expect("true");
  }
  // The tensors say the first of these again, and the rest record how the scales were found.
  weights.ignore({"num_bits", "group_size", "strategy", "block_structure", "scale_dtype", "zp_dtype", "dynamic",
                  "actorder", "observer", "observer_kwargs"});
  group.ignore({"targets", "format", "input_activations", "output_activations"});
}

std::string qweight_format(const Field& settings, std::string_view method) {
  // AutoAWQ calls it a version, and old files of AutoGPTQ have none.
  const Field stated = settings["checkpoint_format"].otherwise(settings["format"]);
  const Field format = method == "awq" ? settings["version"].otherwise(stated) : stated;
  std::string name = to_lower(format.string_or(method == "awq" ? "gemm" : "gptq"));
  if (method == "awq" ? name != "gemm" : name != "gptq" && name != "gptq_v2") {
    format.refuse("\"{}\" is not supported; {}", name, method == "awq" ? "gemm is" : "gptq and gptq_v2 are");
  }
  return name;
}

// GPTQ and AWQ.
void check_qweight_config(const Field& settings, std::string_view method) {
  qweight_format(settings, method);
  if (settings["bits"] && !settings["bits"].is_among("[4, 8]")) settings["bits"].refuse("must be 4 or 8");
  settings["pack_dtype"].expect(R"("int32")");
  settings["is_marlin_format"].expect("false");
  if (to_lower(settings["backend"].string_or("")) == "llm-awq") settings["backend"].refuse("llm-awq is not supported");
  // read_integer_settings reads these, or the tensors say them again.
  settings.ignore({"bits", "group_size", "sym", "desc_act", "static_groups", "dynamic", "meta", "zero_point", "lm_head",
                   "method", "format", "checkpoint_format", "version", "modules_*", "block_name_to_quantize"});
  // How the weights were found.
  settings.ignore({"damp_*",
                   "true_sequential",
                   "act_group_aware",
                   "dataset",
                   "tokenizer",
                   "batch_size",
                   "pad_token_id",
                   "model_*",
                   "module_name_preceding_first_block",
                   "cache_block_outputs",
                   "iters",
                   "lr",
                   "minmax_lr",
                   "nsamples",
                   "seqlen",
                   "amp",
                   "enable_*",
                   "gradient_accumulate_steps",
                   "low_gpu_mem_usage",
                   "scale_dtype",
                   "data_type",
                   "autoround_version",
                   "provider",
                   "to_quant_block_names"});
  // Hints for other programs' kernels.
  settings.ignore({"use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length", "do_fuse",
                   "fuse_max_seq_len"});
}

}  // namespace

IntegerSettings read_integer_settings(const Field& settings) {
  const std::string method = settings["quant_method"].string_or("");
  const Json& json = settings.json();
  IntegerSettings read;
  const auto add_group_size = [&](const Json& owner) {
    const Json& size = json_member(owner, "group_size");
    if (size.is_number_integer() && size > 0 && size < 1 << 30) read.group_sizes.push_back(size.get<int>());
  };
  add_group_size(json);
  for (const Json& group : json_member(json, "config_groups")) add_group_size(json_member(group, "weights"));
  if (method == "awq") read.qweight_layout = IntegerLayout::kAwq;
  if (method != "gptq") return read;
  read.qweight_layout = qweight_format(settings, method) == "gptq" ? IntegerLayout::kGptqV1 : IntegerLayout::kGptq;
  read.is_symmetric = settings["sym"].boolean_or(false);
  read.has_act_order = settings["desc_act"].boolean_or(false);
  // GPTQModel's exceptions for some modules. Zero points and an order of columns can hold any matrix.
  for (const Json& exception : json_member(json, "dynamic")) {
    add_group_size(exception);
    read.is_symmetric &= json_member(exception, "sym") != false;
    read.has_act_order |= json_member(exception, "desc_act") == true;
  }
  // Static groups are fixed before the columns are reordered.
  for (const Json* owner : {&json, &json_member(json, "meta")}) {
    read.has_act_order &= json_member(*owner, "static_groups") != true;
  }
  return read;
}

void check_quantization_config(const Field& settings) {
  const std::string method = settings["quant_method"].string_or("fp8");
  if (method == "gptq" || method == "awq") return check_qweight_config(settings, method);
  if (method != "fp8" && !method.starts_with("modelopt") && method != "compressed-tensors" && method != "mxfp4") {
    settings["quant_method"].refuse(
        "\"{}\" is not supported; fp8, modelopt, compressed-tensors, gptq, awq, mxfp4 and GGUF files are", method);
  }
  if (settings["format"].string_or("").starts_with("marlin")) settings["format"].refuse("of Marlin is not supported");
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
