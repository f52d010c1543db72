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
};

enum class RopeScaling : uint8_t { kNone, kLinear, kLlama3, kYarn };

struct RopeDescription {
  float base = 10000;
  RopeScaling scaling = RopeScaling::kNone;
  float factor = 1;
  int original_context = 0;
  float slow_turns = 0;  // a dimension that turns less often within the original context is slowed by `factor`
  float fast_turns = 0;  // one that turns more often is left alone
};

// A model's shapes and settings, whichever file they came from.
struct ModelDescription {
  const Family* family = nullptr;
  int vocabulary = 0;
  int hidden = 0;
  int trained_context = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  RopeDescription rope;
  std::vector<LayerDescription> layers;
  std::optional<LayerDescription> draft_layer;  // the MTP head's, when the files hold one
};

// The draft layer, when wanted, is the last attention layer.
CacheShape cache_shape(const ModelDescription& description, KvType kv_type, bool with_draft_head);

}  // namespace lockstep
