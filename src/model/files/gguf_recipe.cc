#include "model/files/gguf_recipe.h"

#include <map>

namespace lockstep {
namespace {

// The first and last eighth of the layers, and every third one between.
bool gets_more_bits(int layer, int layers) {
  const int eighth = layers / 8;
  return layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
}

bool is_promoted(const ModelDescription& description, const TensorKey& key) {
  switch (key.role) {
    case Role::kHead:
      return true;
    case Role::kEmbedding:
      return description.tied_embeddings;
    case Role::kValue:
    case Role::kDeltaInput:
    case Role::kDown:
    case Role::kExpertDown:
    case Role::kSharedDown:
      return gets_more_bits(key.layer, description.layer_count(true));
    default:
      return false;
  }
}

DType with_smaller_blocks(DType type) {
  switch (type) {
    case DType::kQ3_K:
      return DType::kQ4_0;
    case DType::kQ4_K:
      return DType::kQ5_0;
    case DType::kQ5_K:
      return DType::kQ5_1;
    case DType::kIQ3_S:
    case DType::kIQ4_XS:
      return DType::kIQ4_NL;
    case DType::kQ6_K:
    case DType::kNvfp4:
      return DType::kQ8_0;
    default:
      return DType::kF16;
  }
}

}  // namespace

DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec) {
  if (!spec.is_matrix || spec.key.role == Role::kRouter || spec.key.role == Role::kSharedRouter) return DType::kF32;
  DType type = recipe.promote && is_promoted(description, spec.key) ? DType::kQ6_K : recipe.type;
  // llama.cpp refuses the scale tensor of an NVFP4 embedding.
  if (type == DType::kNvfp4 && spec.key.role == Role::kEmbedding && !description.tied_embeddings) type = DType::kQ8_0;
  while (spec.cols % block_values(type) != 0) type = with_smaller_blocks(type);
  return type;
}

int gguf_file_type(const GgufRecipe& recipe) {
  const std::map<DType, int> plain = {
      {DType::kF32, 0},    {DType::kF16, 1},     {DType::kQ4_0, 2},  {DType::kQ4_1, 3},
      {DType::kQ8_0, 7},   {DType::kQ5_0, 8},    {DType::kQ5_1, 9},  {DType::kQ3_K, 11},
      {DType::kQ4_K, 14},  {DType::kQ5_K, 16},   {DType::kQ6_K, 18}, {DType::kIQ4_NL, 25},
      {DType::kIQ3_S, 26}, {DType::kIQ4_XS, 30}, {DType::kBF16, 32}, {DType::kNvfp4, 39}};
  return plain.at(recipe.type) + (recipe.promote ? 1 : 0);
}

}  // namespace lockstep
