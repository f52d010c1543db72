#pragma once

// The formats of a whole model, which `twin` and `quantize` offer by name.

#include <string>
#include <string_view>
#include <vector>

#include "formats/dtype.h"

namespace lockstep {

// Which type each matrix of a GGUF file gets.
struct GgufRecipe {
  DType type = DType::kQ8_0;
  bool promote = false;       // llama.cpp's "_M" mixes: Q6_K for the head and for some value and down projections
  bool experts_only = false;  // llama.cpp's MXFP4_MOE: Q8_0 for all but the routed experts
};

// The value of general.file_type.
int gguf_file_type(const GgufRecipe& recipe);

// `type`, or its first fallback whose blocks fill a row of `cols` values.
DType fitting_type(DType type, int cols);

struct TwinFormat {
  std::string name;
  GgufRecipe recipe;
  int scale_rows = 0;          // FP8: 128 for a scale per block, 1 for one per row, 0 for one per tensor
  bool has_act_order = false;  // each matrix's columns are shuffled among its groups

  bool fits_gguf() const { return dtype_info(recipe.type).gguf.tensor_type >= 0; }
  bool fits_safetensors() const { return !is_block_type(recipe.type) || !fits_gguf(); }
};

std::vector<std::string> twin_formats();
// Those that have a quantiser and fit a GGUF file.
std::vector<std::string> quantize_formats();

// Ignores case. A UsageError for an unknown name.
const TwinFormat& find_twin_format(std::string_view name);

}  // namespace lockstep
