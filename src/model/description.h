#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/shapes.h"

namespace lockstep {

struct Family;

// How a sublayer's output, its branch, joins the residual stream.
enum class Residual : uint8_t {
  kPlain,
  kNormed,  // the branch is normalised first, and the layer's whole result is scaled
  kMixed,   // hyper-connections: several streams, mixed afresh for each token and sublayer
};

// norm -> mixer -> residual -> norm -> feed-forward -> residual
struct LayerDescription {
  std::variant<AttentionShape, DeltaShape, LatentShape> mixer;
  bool query_key_norms = false;
  bool value_norm = false;        // without weights
  bool values_from_keys = false;  // one projection gives both
  bool input_bias = false;        // on queries, keys and values
  bool output_bias = false;       // on the mixer's output projection
  int query_rank = 0;             // when latent attention's queries pass through a narrow, normalised row
  // A layer with both runs them side by side, each with norms of its own.
  int feed_forward_width = 0;
  std::optional<ExpertShape> experts;
  Residual residual = Residual::kPlain;
};

// YaRN slows the dimensions that turn seldom within the original context, and leaves alone those that turn often.
struct YarnScaling {
  float factor = 1;
  int original_context = 0;
  float slow_turns = 1;
  float fast_turns = 32;
};

// The divisor of a pair of dimensions that RoPE leaves alone, as GGUF files give it.
inline constexpr float kUnturned = 1e30F;

struct RopeDescription {
  float base = 10000;
  float linear_factor = 1;
  std::vector<float> divisors;  // empty, or one per frequency: Llama 3's scaling, or kUnturned
  std::optional<YarnScaling> yarn;
};

// GGUF orders Llama's query and key rows, and a delta layer's value heads, otherwise than safetensors do.
// It also splits the matrix that expands a latent.
enum class Layout : uint8_t { kSafetensors, kGguf };

// A model's shapes and settings, whichever file they came from.
struct ModelDescription {
  const Family* family = nullptr;
  Layout layout = Layout::kSafetensors;
  int vocabulary = 0;
  int hidden = 0;
  int trained_context = 0;
  float norm_epsilon = 0;
  float latent_epsilon = 0;  // of the norms inside latent attention
  float mixing_epsilon = 0;  // this and the next for Residual::kMixed
  int mixing_rounds = 0;
  bool tied_embeddings = false;
  float embedding_scale = 1;
  float logit_cap = 0;  // 0 is none
  Gating gating;        // of the plain feed-forwards
  RopeDescription rope;
  RopeDescription window_rope;
  std::vector<LayerDescription> layers;
  std::optional<LayerDescription> draft_layer;  // the MTP head's, when the files hold one
  bool draft_has_embedding = false;             // of its own, rather than the trunk's
  bool draft_has_head = false;

  const RopeDescription& rope_of(const AttentionShape& shape) const { return shape.window > 0 ? window_rope : rope; }
  // The draft layer is numbered after the trunk's.
  int draft_index() const { return static_cast<int>(layers.size()); }
  int layer_count(bool with_draft_head) const { return draft_index() + (with_draft_head && draft_layer ? 1 : 0); }
  const LayerDescription& layer(int index) const {
    return index == draft_index() && draft_layer ? *draft_layer : layers.at(index);
  }
};

int mixed_width(const LayerDescription& layer);

// Makes the shapes describe tensors in that layout.
void set_layout(ModelDescription& description, Layout layout);

// The draft layer, when wanted, is the last of its kind.
CacheShape cache_shape(const ModelDescription& description, KvType kv_type, bool with_draft_head);

}  // namespace lockstep
