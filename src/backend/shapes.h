#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace lockstep {

// Causal GQA. A projected row is [queries | keys | values]; when gated, each query head is followed by its gate.
struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int rotary_size = 0;          // leading dimensions that RoPE turns
  bool adjacent_pairs = false;  // RoPE pairs 2i with 2i+1 rather than i with i + rotary_size/2
  bool gated = false;           // the output is multiplied by sigmoid(gate)
  float score_scale = 1;
  float rotary_scale = 1;  // multiplies cos and sin
  int window = 0;          // a token sees so many cached tokens, its own included; 0 is all
  int spatial_pairs =
      0;  // M-RoPE: a rotary pair j below this turns by axis j % 3 of the position, the others by axis 0

  int rope_axis(int pair) const { return pair < spatial_pairs ? pair % 3 : 0; }
  int query_width() const { return heads * head_size * (gated ? 2 : 1); }
  int projected_width() const { return query_width() + 2 * kv_heads * head_size; }
  int output_width() const { return heads * head_size; }
};

inline constexpr int kConvTaps = 4;

// The gated delta rule. q, k and v pass through the convolution; z gates the output, a sets the decay, b is beta's
// logit. Gated DeltaNet has one decay for each head, and its projected row is [q | k | v | z | a | b]. KDA has one for
// each key channel. Its projected row is [q | k | v | low z | low a | b], and a grouped GEMM widens the two low-rank
// parts to a row of gates, [z | a].
struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;
  int head_size = 0;
  bool tiled_heads = false;  // value head h uses key head h % key_heads rather than h / (value_heads / key_heads)
  int gate_rank = 0;         // not 0 for KDA, which has as many key as value heads and gates by sigmoid(z), not silu(z)
  // With rate = -exp(A_log) and f = a + bias, the log of the decay is rate * softplus(f),
  // or decay_floor * sigmoid(-rate * f) where the floor is below 0.
  float decay_floor = 0;
  bool sigmoid_gate = false;  // Gated DeltaNet gates its output as KDA does

  bool has_channel_decay() const { return gate_rank > 0; }
  int conv_width() const { return (2 * key_heads + value_heads) * head_size; }
  int output_width() const { return value_heads * head_size; }
  int projected_width() const {
    return conv_width() + (has_channel_decay() ? 2 * gate_rank : output_width() + value_heads) + value_heads;
  }
};

// Chooses what sparse attention reads. Each complete pool of tokens has one key: the layer-normed keys of its tokens,
// weighted for each channel by the softmax of (gate + pool_bias[place in the pool]). A query scores a pool that ends at
// or before its own token as the sum over heads of weight * relu(query . key), all times (head_size * heads)^-1/2.
// It reads the best `chosen` pools, ties to the earlier, and the tokens after the last complete pool.
struct IndexerShape {
  int heads = 0;  // 0 when attention is dense
  int head_size = 0;
  int pool_tokens = 0;
  int chosen = 0;

  int query_width() const { return heads * head_size; }
  int key_width() const { return 2 * head_size + heads; }  // [key | gate | a weight for each head]
};

// Causal attention over one latent for each token, which all heads read both as key and as value (MLA), without RoPE.
// A row of queries is [own part | shared part] for each head, then the indexer's queries.
// A row of keys is [latent | shared key | the indexer's].
// Grouped GEMMs take each head's own part into the latent's space beforehand, and its result out of it afterwards.
struct LatentShape {
  int heads = 0;
  int latent_size = 0;
  int key_size = 0;     // a query's own part
  int shared_size = 0;  // key dimensions that are cached as they come
  int value_size = 0;
  float score_scale = 1;
  IndexerShape indexer;

  int query_width() const { return heads * (key_size + shared_size) + indexer.query_width(); }
  int key_width() const { return latent_size + shared_size + indexer.key_width(); }
  int absorbed_width() const { return heads * latent_size; }
  int output_width() const { return heads * value_size; }
};

// GQA over the tokens that an indexer chooses. A projected row is attention's, then [the indexer's queries | its key].
// This indexer is simpler than the one above. A pool's key is the RMSNorm of the mean of its tokens' keys, turned by
// RoPE as its first token is. Queries are normed and turned too, and every head has the weight 1.
struct IndexedShape {
  AttentionShape attention;  // causal, with no window
  IndexerShape indexer;

  int projected_width() const { return attention.projected_width() + indexer.query_width() + indexer.head_size; }
};

// A grouped GEMM, whose matrix is block-diagonal. Group g reads `inputs` values from column first_input + g *
// input_stride, and writes `outputs` values from column g * outputs.
struct GroupShape {
  int groups = 0;
  int outputs = 0;
  int inputs = 0;
  int first_input = 0;
  int input_stride = 0;
};

enum class Activation : uint8_t {
  kSilu,
  kGelu,       // the tanh form
  kQuickGelu,  // x * sigmoid(kQuickGeluSlope * x)
};
inline constexpr float kQuickGeluSlope = 1.702F;

// SwiGLU or GeGLU: activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gating {
  Activation activation = Activation::kSilu;
  float limit = 0;  // 0 is none
  float up_offset = 0;

  bool operator==(const Gating&) const = default;
};

enum class Scoring : uint8_t {
  kSoftmax,
  kSigmoid,  // experts are chosen by score + selection bias, and weighted by the score alone
};

// An MoE layer. A token goes to the `active` experts that score highest, ties to the lower index.
struct ExpertShape {
  int experts = 0;
  int active = 0;
  int width = 0;
  int shared_width = 0;     // of the expert that every token also uses; 0 when there is none
  bool renormalize = true;  // the chosen scores are divided by their sum
  Scoring scoring = Scoring::kSoftmax;
  float routed_scale = 1;    // multiplies the weights of the chosen
  bool shared_gated = true;  // the shared expert has a router of its own, rather than the weight 1
  Gating gating;
  bool biased = false;  // the router and the routed experts' projections have biases

  bool operator==(const ExpertShape&) const = default;
};

// Hyper-connections and gated streams keep this many copies of the residual side by side in one row.
inline constexpr int kStreams = 4;
// A sublayer's mixing of them: what it reads of each, what it adds to each, and a matrix that mixes them.
inline constexpr int kMixingWidth = 2 * kStreams + kStreams * kStreams;

// Hashed n-grams. For each length n from 2 to the order, the hash is the XOR over i below n of multipliers[i] times the
// token i places back. Before the sequence's start, and from a `boundary` token backwards, every token counts as that
// one. The heads are dealt evenly to the lengths, shortest first, and each names row first_rows + hash % head_rows of a
// table. A projected row is [a key for each stream | one value].
struct NgramShape {
  int width = 0;  // of a stream
  int32_t boundary = 0;
  std::vector<uint64_t> multipliers;
  std::vector<uint64_t> head_rows;
  std::vector<uint64_t> first_rows;

  int order() const { return static_cast<int>(multipliers.size()); }
  int heads() const { return static_cast<int>(head_rows.size()); }
  int projected_width() const { return (kStreams + 1) * width; }
  uint64_t table_rows() const {
    uint64_t rows = 0;
    for (size_t head = 0; head < head_rows.size(); ++head) rows = std::max(rows, first_rows[head] + head_rows[head]);
    return rows;
  }
};
inline constexpr float kLeastNgramScore = 1e-6F;

enum class KvType : uint8_t {
  k16Bit,
  k8Bit,  // integers with one scale per token and head
};

// The KV cache. A page holds kPageTokens of keys and values for every layer that sees all of the past.
// A slot holds what stays bounded: the state of delta and n-gram layers, and the recent keys and values of layers with
// a window.
struct CacheShape {
  std::vector<AttentionShape> attention_layers;
  std::vector<DeltaShape> delta_layers;
  KvType kv_type = KvType::k16Bit;  // latents always have 16 bits
  std::vector<LatentShape> latent_layers;
  std::vector<IndexedShape> indexed_layers;  // always in 16 bits too
  std::vector<NgramShape> ngram_layers;

  bool has_pages() const {
    for (const AttentionShape& layer : attention_layers) {
      if (layer.window == 0) return true;
    }
    return !latent_layers.empty() || !indexed_layers.empty();
  }
  bool has_slots() const {
    for (const AttentionShape& layer : attention_layers) {
      if (layer.window > 0) return true;
    }
    return !delta_layers.empty() || !ngram_layers.empty();
  }
};

enum class CacheUnit : uint8_t { kPage, kSlot };

// Host pages and slots are numbered after the others and serve only as the source or target of a copy.
struct CacheCapacity {
  int pages = 0;
  int slots = 0;
  int host_pages = 0;
  int host_slots = 0;
};

}  // namespace lockstep
