#include "model/files/gguf_recipe.h"

namespace lockstep {
namespace {

// The first and last eighth of the layers, and every third one between.
bool gets_more_bits(int layer, int layers) {
  const int eighth = layers / 8;
  return layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2;
}

bool is_promoted(const ModelDescription& description, const TensorSpec& spec) {
  if (spec.use == Use::kValues || spec.use == Use::kDown) {
    return gets_more_bits(spec.layer, description.layers + (description.draft ? 1 : 0));
  }
  return spec.use == Use::kHead || (spec.use == Use::kEmbedding && description.tied_embeddings);
}

}  // namespace

DType gguf_type(const GgufRecipe& recipe, const ModelDescription& description, const TensorSpec& spec) {
  if (!spec.is_matrix() || spec.use == Use::kRouter) return DType::kF32;
  DType type = recipe.promote && is_promoted(description, spec) ? DType::kQ6_K : recipe.type;
  // llama.cpp refuses the scale tensor of an NVFP4 embedding.
  if (type == DType::kNvfp4 && spec.use == Use::kEmbedding && !description.tied_embeddings) type = DType::kQ8_0;
  return fitting_type(type, spec.cols);
}

}  // namespace lockstep
