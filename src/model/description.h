#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/shapes.h"

namespace lockstep {

struct Family;

// norm -> mixer -> add -> norm -> gated feed-forward -> add
struct LayerDescription {
  std::variant<AttentionShape, DeltaShape> mixer;
  bool query_key_norms = false;
  bool input_bias = false;   // on queries, keys and values
  bool output_bias = false;  // on the mixer's output projection
  int feed_forward_width = 0;
  std::optional<ExpertShape> experts;  // in place of the plain feed-forward
};

// YaRN slows the dimensions that turn seldom within the original context, and leaves alone those that turn often.
struct YarnScaling {
  float factor = 1;
  int original_context = 0;
  float slow_turns = 1;
  float fast_turns = 32;
};

struct RopeDescription {
  float base = 10000;
  float linear_factor = 1;
  std::vector<float> divisors;  // empty, or one per frequency: Llama 3's scaling
  std::optional<YarnScaling> yarn;
};

// GGUF orders Llama's query and key rows, and a delta layer's value heads, otherwise than safetensors do.
enum class Layout : uint8_t { kSafetensors, kGguf };

// A model's shapes and settings, whichever file they came from.
struct ModelDescription {
  const Family* family = nullptr;
  Layout layout = Layout::kSafetensors;
  int vocabulary = 0;
  int hidden = 0;
  int trained_context = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  RopeDescription rope;
  std::vector<LayerDescription> layers;
  std::optional<LayerDescription> draft_layer;  // the MTP head's, when the files hold one
  bool draft_has_embedding = false;             // of its own, rather than the trunk's
  bool draft_has_head = false;

  // The draft layer is numbered after the trunk's.
  int draft_index() const { return static_cast<int>(layers.size()); }
  int layer_count(bool with_draft_head) const { return draft_index() + (with_draft_head && draft_layer ? 1 : 0); }
  const LayerDescription& layer(int index) const {
    return index == draft_index() && draft_layer ? *draft_layer : layers.at(index);
  }
};

int projected_width(const LayerDescription& layer);
int mixed_width(const LayerDescription& layer);

// Makes the shapes describe tensors in that layout.
void set_layout(ModelDescription& description, Layout layout);

// The draft layer, when wanted, is the last attention layer.
CacheShape cache_shape(const ModelDescription& description, KvType kv_type, bool with_draft_head);

}  // namespace lockstep
