// What Gemma 3 and Gemma 4 share.
#pragma once

#include <cmath>

#include "formats/scalars.h"
#include "model/families/common.h"

namespace lockstep {

// Unless a config lists the layers' types, every sixth sees all tokens.
inline constexpr int kGemmaGlobalInterval = 6;

inline constexpr TensorName kGemmaMlpNorm{"ffn_norm.weight", "pre_feedforward_layernorm.weight"};

// The factor of an embedding of that width. The model was trained with it rounded to its weights' type.
inline float gemma_embedding_scale(const Field& config, int width) {
  const float scale = std::sqrt(static_cast<float>(width));
  return config[config.has("dtype") ? "dtype" : "torch_dtype"].string_or("") == "float32" ? scale
                                                                                          : round_to_bf16(scale);
}

inline bool is_gemma_global(const Field& config, const std::string& type) {
  if (type != "full_attention" && type != "sliding_attention") {
    config.refuse("the layer type \"{}\" is not supported", type);
  }
  return type == "full_attention";
}

}  // namespace lockstep
