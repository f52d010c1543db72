#pragma once

#include "formats/dtype.h"
#include "model/tensors.h"

namespace lockstep {

// Which type each matrix of a GGUF file gets.
struct GgufRecipe {
  DType type = DType::kQ8_0;
  bool promote = false;  // llama.cpp's "_M" mixes: Q6_K for the head and for some value and down projections
};

// Routers stay F32, and a row that is not whole blocks of the wanted type falls back as it does in llama.cpp.
DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec);

// The value of general.file_type.
int gguf_file_type(const GgufRecipe& recipe);

}  // namespace lockstep
