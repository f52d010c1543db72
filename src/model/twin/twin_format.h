#pragma once

#include <string_view>

#include "model/files/gguf_recipe.h"

namespace lockstep {

struct TwinFormat {
  std::string_view name;
  GgufRecipe recipe;
  int scale_rows = 0;  // FP8: 128 for a scale per block, 1 for one per row, 0 for one per tensor

  bool is_plain() const { return block_values(recipe.type) == 1 && recipe.type != DType::kFp8; }
  bool fits_gguf() const { return recipe.type != DType::kFp8 && recipe.type != DType::kNvfp4Planes; }
  bool fits_safetensors() const { return is_plain() || !fits_gguf(); }
};

// A UsageError for an unknown name.
const TwinFormat& find_twin_format(std::string_view name);

}  // namespace lockstep
