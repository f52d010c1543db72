#pragma once

#include "backend/resources.h"

namespace lockstep {

class VisionOperations;

// What a forward pass is made of. These comments are the definitions, and backend/reference has them as plain loops.
//
// Operations are batch-invariant: the bits of an output row depend on that row's inputs, and for attention on its own
// sequence, and on nothing else in the step. An operation sets the `count` of the rows that it writes. Rows of the
// wrong kind, width or number are an Error before anything is written.
//
// Unless a comment says otherwise, a parameter's name gives its kind of rows:
//   kFloat       residual, branch, other, logits, counts, streams, mixing, embedded, source, parts, common, blended
//   kNormalized  normalized, selected, held, routed_by, input
//   kActivation  all others
class Operations {
 public:
  virtual ~Operations() = default;

  // Those for images. Null on a back end that has none.
  virtual VisionOperations* vision() { return nullptr; }

  // ---- Inputs ----

  // residual[i] = table[step.tokens[i]], dequantised.
  virtual void embed(const Matrix& table, Rows& residual) = 0;
  // residual[step.embedded_rows[i]] = step.embeddings[i][0], bit for bit. The other rows stay. With no such rows it
  // costs nothing, so a program calls it in every step.
  virtual void place_embeddings(Rows& residual) = 0;
  // A draft (MTP) head's input: out[i] = [embedding_norm(embedded[i]) | hidden_norm(source_norm(source[j]))], where
  // j = step.source_rows[i].
  virtual void join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source,
                                const Norm& source_norm, const Norm& hidden_norm, Rows& out) = 0;
  // Per-layer embeddings, in place: gate = gelu(gate) * (norm(context[part]) + factor * embedded[part]). A part of a
  // row is a run of gate.width values.
  virtual void gate_embeddings(const Rows& context, const Norm& norm, const Rows& embedded, float factor, int part,
                               Rows& gate) = 0;

  // ---- GEMMs. In the first three, `in` is kActivation or kNormalized. ----
  //
  // LoRA: if the matrix has adapters and a sequence of the step names one, `in` has a row for every token of the step.
  // Each row's `in * matrix^T + bias` then gains the updates in the slot that its sequence names, before any gating.
  // Outputs that no update covers have the bits that they would have without adapters.

  // out = in * matrix^T + bias. `out` is kActivation or kFloat.
  virtual void project(const Rows& in, const Matrix& matrix, Rows& out) = 0;
  // The first half of a SwiGLU or GeGLU MLP: out = gating(gate, up), where [gate | up] = in * matrix^T + bias.
  virtual void project_gated(const Rows& in, const Matrix& matrix, Rows& out) = 0;
  // residual += in * matrix^T + bias, then normalized = norm(residual). `in` and `normalized` are different rows.
  virtual void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                                     Rows& normalized) = 0;
  // A GEMM for each group of columns, as GroupShape defines it.
  virtual void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) = 0;
  // out = in * matrix^T, all in FP32: both rows are kFloat. The matrix is [out.width, in.width].
  virtual void project_floats(const Rows& in, const Vector& matrix, Rows& out) = 0;

  // ---- Token mixers. Each takes a row for every token of the step, and adds those tokens to the cache. ----

  // GQA, in this order: the RMSNorms of queries, keys and values; RoPE at step.rope_positions; the cache write; causal
  // attention over keys and values as the cache stores them; and the output gate.
  virtual void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) = 0;
  // The same for layers that share keys and values. All pass the same `projected`, cache layer, and key and value
  // norms. Each has its own `queries`, which may be `projected` itself. Only the call that `is_last` in its step is
  // sure to add the tokens to the cache, since a window may drop keys that the other calls need.
  virtual void attend_shared(const Rows& queries, const Rows& projected, const AttentionWeights& weights, bool is_last,
                             Cache& cache, Rows& out) = 0;
  // MLA, in this order: the latent's RMSNorm; the cache write; the indexer's choice of tokens; and causal attention.
  // A head's score is score_scale * (absorbed query . latent + the query's shared part . shared key). `absorbed` and
  // `out` have a latent for each head.
  virtual void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                             Cache& cache, Rows& out) = 0;
  // The same as `attend`, over the tokens that the indexer of IndexedShape chooses.
  virtual void attend_indexed(const Rows& projected, const IndexedWeights& weights, Cache& cache, Rows& out) = 0;
  // Gated DeltaNet. q, k and v pass through the causal convolution and SiLU; q and k are scaled to length 1, and q then
  // by head_size^-1/2. For each token and head, with the decay of DeltaShape and beta = sigmoid(b):
  //   S = decay * S;  S += k (beta (v - S^T k))^T;  out = output_norm(S^T q) * silu(z)
  virtual void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) = 0;
  // KDA: the same with a decay for each key channel, and sigmoid(z) for silu(z). `gates` is [z | a].
  virtual void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                                  Rows& out) = 0;

  // ---- MoE. `in` is kNormalized. If the step asks, each call fills the next columns of result.routed_experts. ----

  // branch = the weighted outputs of the chosen experts, added best first, and then the shared expert's. The router
  // reads `routed_by`, which may be `in`.
  virtual void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) = 0;
  // residual += the same sum routed by `in`, then normalized = norm(residual). `in` and `normalized` are different
  // rows.
  virtual void experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                                     Rows& normalized) = 0;

  // ---- The residual. A branch is a sublayer's output before it joins the residual. ----

  // normalized = norm(residual)
  virtual void normalize(const Rows& residual, const Norm& norm, Rows& normalized) = 0;
  // residual *= factor
  virtual void scale(Rows& residual, float factor) = 0;
  // branch = norm(branch) + other_norm(other)
  virtual void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) = 0;
  // residual = (residual + branch_norm(branch)) * factor, then normalized = norm(residual).
  virtual void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                          Rows& normalized) = 0;
  // Hyper-connections, on the way into a sublayer. `mixing` comes as logits and leaves as [read | write | matrix], as
  // MixingWeights defines. residual = the sum of read[i] * streams[i], then normalized = norm(residual). Without
  // weights, `mixing` is not touched and the residual is the mean of the streams.
  virtual void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual,
                              const Norm& norm, Rows& normalized) = 0;
  // On the way out: streams[j] = write[j] * branch + the sum of matrix[i][j] * streams[i]. Without a mixing, each
  // becomes the branch.
  virtual void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) = 0;

  // ---- Gated streams. Their norm is an RMSNorm of each stream, with a weight for every value of the row. Whatever
  // writes `streams` also sets normed = norm(streams). ----

  // streams[s] = parts[s] + common, which may be null.
  virtual void start_streams(const StreamParts& parts, const Rows* common, Rows& streams, const Norm& norm,
                             Rows& normed) = 0;
  // streams[s] += 2 sigmoid(logit[s] / kStreams) * branch, where the logits are the last columns of `low`.
  virtual void add_to_streams(const Rows& branch, const Rows& low, Rows& streams, const Norm& norm, Rows& normed) = 0;
  // input = the mean over the streams of sigmoid(silu(low / kStreams) * up^T) * normed. `up` is one group, which reads
  // the first columns of `low`. `blended`, which may be null, gets the same in FP32.
  virtual void blend_streams(const Rows& normed, const Rows& low, const GroupedMatrix& up, Rows* blended,
                             Rows& input) = 0;
  // For a draft head: left[i] = embedding_norm(embedded[i]), and right[i] is one stream of
  // source_norm(source[step.source_rows[i]]). If the two are the same rows, they hold [left | right].
  virtual void join_draft_stream(const Rows& embedded, const Norm& embedding_norm, const Rows& source,
                                 const Norm& source_norm, int stream, Rows& left, Rows& right) = 0;
  // out[i] = the table's rows for the n-grams that end at step.tokens[i], head after head, as NgramShape defines them.
  // It adds the tokens to the cache, and the next operation adds the inputs of its convolution.
  virtual void look_up_ngrams(const NgramWeights& weights, Cache& cache, Rows& out) = 0;
  // With score = key_norm(keys)[s] . normed[s] / sqrt(width), and root = sign(score) sqrt(max(|score|,
  // kLeastNgramScore)):
  //   gated[s] = sigmoid(root) * value;  streams += gated + silu(convolution(conv_norm(gated)))
  // The convolution is causal, and its taps lie `order` tokens apart.
  virtual void add_ngrams(const Rows& projected, const NgramWeights& weights, Cache& cache, Rows& streams,
                          const Norm& norm, Rows& normed) = 0;

  // ---- Outputs ----

  // result.hidden[i] = norm(residual[step.hidden_rows[i]]), in FP32 throughout. With no such rows it costs nothing, so
  // a program calls it in every step. A norm without weights changes nothing.
  virtual void keep_hidden(const Rows& residual, const Norm& norm) = 0;
  // held[hold.place] = normalized[hold.row] for each of step.holds, bit for bit. The other rows stay, and the count of
  // `held` only grows. With no holds it costs nothing.
  virtual void hold_rows(const Rows& normalized, Rows& held) = 0;
  // selected[i] = normalized[step.outputs[first + i].row] for i below `count`, or the row of `held` that it names.
  // `held` may be null if none does.
  virtual void select_outputs(const Rows& normalized, const Rows* held, int first, int count, Rows& selected) = 0;
  // logits = cap * tanh(logits / cap)
  virtual void soft_cap(Rows& logits, float cap) = 0;
  // Applies step.count_updates to `counts`, which has a row for each place and a column for each token. A token of the
  // prompt is set to sampling::kPromptCount, and then each token of the reply adds 1. The other rows stay, and the
  // number of rows only grows. It comes before the step's `sample`. With no updates it costs nothing.
  virtual void count_tokens(Rows& counts) = 0;
  // Draws result.samples[first + i] from logits[i] as sampling/math.h defines, and keeps the logits if the step asks.
  // `counts` may be null if no output names a place in it.
  virtual void sample(const Rows& logits, const Rows* counts, int first) = 0;
};

}  // namespace lockstep
