#include "model/files/gguf_recipe.h"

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

}  // namespace

DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec) {
  if (!spec.is_matrix || spec.key.role == Role::kRouter || spec.key.role == Role::kSharedRouter) return DType::kF32;
  DType type = recipe.promote && is_promoted(description, spec.key) ? DType::kQ6_K : recipe.type;
  // llama.cpp refuses the scale tensor of an NVFP4 embedding.
  if (type == DType::kNvfp4 && spec.key.role == Role::kEmbedding && !description.tied_embeddings) type = DType::kQ8_0;
  return fitting_type(type, spec.cols);
}

}  // namespace lockstep
