#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

// Causal attention. A projected row is [queries | keys | values]; when gated, each query head is followed by its gate.
struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int rotary_size = 0;          // leading dimensions that RoPE turns
  bool adjacent_pairs = false;  // RoPE pairs 2i with 2i+1 rather than i with i + rotary_size/2
  bool gated = false;           // the output is multiplied by sigmoid(gate)
  float score_scale = 1;
  float rotary_scale = 1;  // multiplies cos and sin

  int query_width() const { return heads * head_size * (gated ? 2 : 1); }
  int projected_width() const { return query_width() + 2 * kv_heads * head_size; }
  int output_width() const { return heads * head_size; }
};

inline constexpr int kConvTaps = 4;

// Gated DeltaNet. A projected row is [q | k | v | z | a | b], and q, k and v pass through the convolution.
struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;
  int head_size = 0;
  bool tiled_heads = false;  // value head h uses key head h % key_heads rather than h / (value_heads / key_heads)

  int conv_width() const { return (2 * key_heads + value_heads) * head_size; }
  int output_width() const { return value_heads * head_size; }
  int projected_width() const { return conv_width() + output_width() + 2 * value_heads; }
};

// Routed feed-forward. A token goes to the `active` experts with the highest router logits, ties to the lower index.
struct ExpertShape {
  int experts = 0;
  int active = 0;
  int width = 0;
  int shared_width = 0;     // of the expert that every token also uses; 0 when there is none
  bool renormalize = true;  // the softmax runs over the chosen logits rather than over all
};

enum class KvType : uint8_t {
  k16Bit,
  k8Bit,  // integers with one scale per token and head
};

// A page holds kPageTokens of keys and values for every attention layer; a slot holds every delta layer's state.
struct CacheShape {
  std::vector<AttentionShape> attention_layers;
  std::vector<DeltaShape> delta_layers;
  KvType kv_type = KvType::k16Bit;
};

// Host pages and slots are numbered after the others and serve only as the source or target of a copy.
struct CacheCapacity {
  int pages = 0;
  int slots = 0;
  int host_pages = 0;
  int host_slots = 0;
};

}  // namespace lockstep
