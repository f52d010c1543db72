#include "model/description.h"

#include "model/families/family.h"

namespace lockstep {

int mixed_width(const LayerDescription& layer) {
  return std::visit([](const auto& shape) { return shape.output_width(); }, layer.mixer);
}

void set_layout(ModelDescription& description, Layout layout) {
  description.layout = layout;
  for (LayerDescription& layer : description.layers) {
    if (auto* attention = std::get_if<AttentionShape>(&layer.mixer)) {
      attention->adjacent_pairs = layout == Layout::kGguf && description.family->gguf_pairs_adjacent;
    } else if (auto* delta = std::get_if<DeltaShape>(&layer.mixer)) {
      delta->tiled_heads = layout == Layout::kGguf;
    }
  }
}

CacheShape cache_shape(const ModelDescription& description, KvType kv_type, bool with_draft_head) {
  CacheShape shape{.kv_type = kv_type};
  for (int index = 0; index < description.layer_count(with_draft_head); ++index) {
    const auto& mixer = description.layer(index).mixer;
    if (const auto* attention = std::get_if<AttentionShape>(&mixer)) {
      shape.attention_layers.push_back(*attention);
    } else if (const auto* delta = std::get_if<DeltaShape>(&mixer)) {
      shape.delta_layers.push_back(*delta);
    } else {
      shape.latent_layers.push_back(std::get<LatentShape>(mixer));
    }
  }
  if (kv_type != KvType::k16Bit && !shape.latent_layers.empty()) {
    fail<UsageError>("{} caches small latents, which stay in 16 bits; leave out --kv-cache", description.family->name);
  }
  return shape;
}

}  // namespace lockstep
