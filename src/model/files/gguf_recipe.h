#pragma once

#include "formats/recipes.h"
#include "model/description.h"

namespace lockstep {

// Routers stay F32, and a row that is not whole blocks of the wanted type falls back as it does in llama.cpp.
DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec);

}  // namespace lockstep
