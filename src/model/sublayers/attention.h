#pragma once

#include "model/description.h"
#include "model/rope.h"

namespace lockstep {

// Causal GQA with RoPE, over all of the past or a sliding window.
// Order of summation: keys in splits that begin at fixed positions, reduced first to last.
struct Attention {
  AttentionShape shape;
  RopeDescription rope;
  bool query_key_norms = false;
  bool value_norm = false;        // without weights
  bool values_from_keys = false;  // one projection gives both
  bool input_bias = false;        // on queries, keys and values
  bool output_bias = false;
  bool gguf_pairs_adjacent = false;  // llama.cpp's converter reorders the queries and keys so
  bool sinks = false;                // each head's softmax has a learnt score that stands for no token
  int keys_from = kNoLayer;          // an earlier layer of the same shape, whose keys and values stand for its own

  Branch build(Builder& builder) const;
  void fit_to_gguf(TensorReader& file, int layer);
};

LOCKSTEP_HASH_MEMBERS(AttentionShape, heads, kv_heads, head_size, rotary_size, adjacent_pairs, gated, score_scale,
                      rotary_scale, window, spatial_pairs)
LOCKSTEP_HASH_MEMBERS(IndexerShape, heads, head_size, pool_tokens, chosen)
LOCKSTEP_HASH_MEMBERS(YarnScaling, factor, original_context, slow_turns, fast_turns, truncates)
LOCKSTEP_HASH_MEMBERS(RopeDescription, base, linear_factor, divisors, yarn)
LOCKSTEP_HASH_MEMBERS(Attention, shape, rope, query_key_norms, value_norm, values_from_keys, input_bias, output_bias,
                      gguf_pairs_adjacent, sinks, keys_from)

// Other mixers have these too.
inline constexpr TensorKind kQuery{"attn_q.weight", "self_attn.q_proj.weight", Use::kProjection, 4};
inline constexpr TensorKind kKey{"attn_k.weight", "self_attn.k_proj.weight", Use::kProjection, 5};
inline constexpr TensorKind kValue{"attn_v.weight", "self_attn.v_proj.weight", Use::kValues, 6};
inline constexpr TensorKind kAttentionOutput{"attn_output.weight", "self_attn.o_proj.weight", Use::kOutput, 7};
inline constexpr TensorKind kQueryNorm{"attn_q_norm.weight", "self_attn.q_norm.weight", Use::kNorm, 12};
inline constexpr TensorKind kKeyNorm{"attn_k_norm.weight", "self_attn.k_norm.weight", Use::kNorm, 13};
inline constexpr std::string_view kGgufQkv = "attn_qkv.weight";

// Scores of this deviation make a twin's attention favour a few keys, as a trained model's does.
inline constexpr float kTwinQueryGain = 2.5;

}  // namespace lockstep
