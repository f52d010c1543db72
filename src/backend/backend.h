#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/expert_traffic.h"
#include "backend/shapes.h"
#include "backend/step.h"
#include "base/error.h"
#include "formats/matrix_view.h"

namespace lockstep {

// Memory in a back end's own layout. It may be passed only to the back end that made it, and must not outlive it.
class Resource {
 public:
  Resource() = default;
  Resource(const Resource&) = delete;
  Resource& operator=(const Resource&) = delete;
  virtual ~Resource() = default;
};

class Matrix : public Resource {};
class GroupedMatrix : public Resource {};
class Vector : public Resource {};
class Experts : public Resource {};

class Cache : public Resource {
 public:
  // Copies take effect after the steps launched so far and before later ones.
  virtual void copy_page(int from, int to) = 0;
  virtual void copy_slot(int from, int to) = 0;
};

enum class RowsKind : uint8_t {
  kFloat,       // FP32: the residual stream and logits
  kActivation,  // what flows between operations, at the back end's working precision
};

// One row per token. The operation that writes the rows sets `count`.
class Rows : public Resource {
 public:
  Rows(RowsKind kind, int capacity, int width) : kind(kind), capacity(capacity), width(width) {}
  const RowsKind kind;
  const int capacity;
  const int width;
  int count = 0;
};

// One weight matrix made of parts stacked by rows. The parts may differ in type.
struct MatrixSource {
  std::vector<MatrixView> parts;
  std::vector<float> bias;  // empty, or one per row
  bool gated = false;       // two parts, gate then up, for project_gated
  Gating gating;
};

// down * gating(gate * x, up * x)
struct ExpertSource {
  MatrixView gate;
  MatrixView up;
  MatrixView down;
};

// Routed experts share the type of each projection, but each has its own scales.
struct ExpertsSource {
  ExpertShape shape;
  MatrixView router;  // [experts, hidden]
  std::vector<ExpertSource> routed;
  ExpertSource shared;       // when shape.shared_width is not 0
  MatrixView shared_router;  // [1, hidden], when shape.shared_gated: its product's sigmoid weights the shared expert
  // With a host tier: how many routed experts the device holds, the rest being fetched as needed. 0 is all.
  int resident = 0;
  bool from_disk = false;             // the rest do not fit the host's memory either
  std::vector<float> selection_bias;  // one for each expert, under sigmoid scoring
};

// x * weight / sqrt(mean(x^2) + epsilon). Loaders fold any "1 +" into the weight.
struct Norm {
  const Vector* weight = nullptr;
  float epsilon = 0;
};

struct AttentionWeights {
  int layer = 0;                        // among the cache's attention layers, which also gives the shape
  Norm query_norm;                      // per head, before RoPE; skipped when its weight is null
  Norm key_norm;                        //
  const Vector* frequencies = nullptr;  // rotary_size/2; the angle is float(position) * frequency, in FP32
  Norm value_norm;                      // per head; skipped when its weight is null
};

struct DeltaWeights {
  int layer = 0;                       // among the cache's delta layers
  const Vector* conv = nullptr;        // [conv_width, kConvTaps], the last tap for the current token
  const Vector* decay_rate = nullptr;  // -exp(A_log), per value head
  const Vector* decay_bias = nullptr;  // dt_bias, per value head or, for KDA, per channel
  Norm output_norm;                    // per head
};

struct LatentWeights {
  int layer = 0;  // among the cache's latent layers
  Norm latent_norm;
  // With an indexer: the layer norm of its keys, which subtracts the mean and adds a bias.
  Norm index_norm;
  const Vector* index_bias = nullptr;
  const Vector* pool_bias = nullptr;  // [pool_tokens, head_size]
};

// Turns a token's logits, m = logits / sqrt(mean(streams^2) + norm_epsilon), into its mixing. Each of m's three parts
// is multiplied by its scale and added to its base. Then read = sigmoid(.) + epsilon and write = 2 sigmoid(.). The
// matrix is a softmax along rows, plus epsilon, whose columns are divided by (their sum + epsilon), and then
// rounds - 1 times its rows and its columns.
struct MixingWeights {
  const Vector* base = nullptr;  // kMixingWidth
  std::array<float, 3> scales = {};
  float norm_epsilon = 0;
  float epsilon = 0;
  int rounds = 0;
};

struct BackendInfo {
  std::string name;      // "reference", "cpu" or "cuda"
  std::string hardware;  // for people
  std::string numerics;  // changes whenever the bits may; part of the fingerprint
  bool has_host_tier = false;
  int preferred_step_rows = 0;  // enough rows to run products at full rate
};

// Totals over the profiled calls of one kind of operation.
struct OperationTime {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
  double bytes = 0;  // that the calls had to move
  double flops = 0;
};

// The operations a forward pass is made of. Every output row depends on its own inputs alone, bit for bit.
// One thread drives a back end at a time. An unsupported shape is an Error before anything is written.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual BackendInfo info() const = 0;

  // Sizes, known before any weight is read.
  virtual int64_t free_bytes() const = 0;
  virtual int64_t matrix_bytes(const MatrixSource& source) const = 0;
  virtual int64_t grouped_bytes(const GroupShape& shape) const = 0;
  virtual int64_t rows_bytes(RowsKind kind, int capacity, int width) const = 0;
  virtual int64_t page_bytes(const CacheShape& shape) const = 0;
  virtual int64_t slot_bytes(const CacheShape& shape) const = 0;
  virtual int64_t workspace_bytes(const CacheShape& shape, int step_rows) const = 0;

  // The source's memory must outlive the matrix: a back end may compute straight from it.
  virtual std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) = 0;
  // `values` is [groups, outputs, inputs]. A fast back end may round them to BF16.
  virtual std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) = 0;
  virtual std::unique_ptr<Vector> make_vector(std::span<const float> values) = 0;
  virtual std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) = 0;
  virtual std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) = 0;

  // Starts a step whose work is the operations that `program` calls; it may still be running on return.
  // Steps with one `program_id` and equal numbers of tokens and outputs must call the same operations on the same
  // resources, because a back end may replay a recording and not call `program`. Id 0 is never recorded.
  virtual void launch(const Step& step, int program_id, const std::function<void()>& program) = 0;
  // Waits for the oldest step not yet collected. Every step is collected, and at most two are outstanding.
  virtual StepResult collect() = 0;

  // Operations, called only from a program. Inputs and outputs are activations unless named a stream or logits.
  virtual void embed(const Matrix& table, Rows& stream) = 0;
  // A normalised activation can be read only by expert layers, select_outputs, and the operations on a Matrix.
  virtual void normalize(const Rows& stream, const Norm& norm, Rows& normalized) = 0;
  // out = in * matrix^T + bias, into rows of either kind.
  virtual void project(const Rows& in, const Matrix& matrix, Rows& out) = 0;
  // out = gating(gate, up)
  virtual void project_gated(const Rows& in, const Matrix& matrix, Rows& out) = 0;
  // stream += in * matrix^T + bias, then normalize(stream, norm, normalized).
  virtual void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& stream, const Norm& norm,
                                     Rows& normalized) = 0;
  virtual void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) = 0;
  // out = in * matrix^T, all in FP32. The matrix is [out.width, in.width].
  virtual void project_floats(const Rows& in, const Vector& matrix, Rows& out) = 0;
  // Query, key and value norms, RoPE, the cache write, attention over keys and values as stored, and the gate.
  virtual void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) = 0;
  // Convolution, SiLU, the gated delta rule, then rmsnorm(o) * silu(z) per head.
  virtual void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) = 0;
  // The same for KDA.
  virtual void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                                  Rows& out) = 0;
  // The latent's norm, the cache write, the indexer's choice, and attention. A head's score is
  // score_scale * (absorbed query . latent + shared part . shared key). `absorbed` and `out` have a latent for each
  // head.
  virtual void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                             Cache& cache, Rows& out) = 0;
  // A draft head's input: [embedding_norm(embedded) | hidden_norm(source_norm(source[step.source_rows]))].
  virtual void join_draft_input(const Rows& embedded_stream, const Norm& embedding_norm, const Rows& source_stream,
                                const Norm& source_norm, const Norm& hidden_norm, Rows& out) = 0;
  // Copies the rows named by the step's outputs [first, first + count).
  virtual void select_outputs(const Rows& normalized, int first, int count, Rows& selected) = 0;
  // Row i of `logits` serves output first + i.
  virtual void sample(const Rows& logits, int first) = 0;

  // For models whose sublayers do not simply add to the stream. A branch is a sublayer's output. All rows but
  // `normalized` are FP32.
  virtual void scale(Rows& rows, float factor) = 0;
  // rows = cap * tanh(rows / cap)
  virtual void soft_cap(Rows& rows, float cap) = 0;
  // branch = norm(branch) + other_norm(other)
  virtual void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) = 0;
  // stream = (stream + branch_norm(branch)) * factor, then normalize.
  virtual void add_branch(const Rows& branch, const Norm& branch_norm, Rows& stream, float factor, const Norm& norm,
                          Rows& normalized) = 0;
  // `mixing` comes as logits and leaves as [read | write | matrix]. stream = sum of read[i] * streams[i], then
  // normalize. Without weights, `mixing` is not touched and the stream is the mean.
  virtual void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& stream,
                              const Norm& norm, Rows& normalized) = 0;
  // streams[j] = write[j] * branch + sum of matrix[i][j] * streams[i]. Without a mixing, each becomes the branch.
  virtual void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) = 0;

  // All expert layers share the workspace of the largest.
  virtual int64_t experts_bytes(const ExpertsSource& source) const = 0;
  virtual int64_t experts_workspace_bytes(const ExpertsSource& /*source*/, int /*step_rows*/) const { return 0; }
  virtual std::unique_ptr<Experts> make_experts(const ExpertsSource& source) = 0;
  // stream += the weighted outputs of the chosen experts, best first, then of the shared one; then normalize.
  // `in` is a normalised activation, and other rows than `normalized`.
  virtual void experts_add_normalize(const Rows& in, const Experts& experts, Rows& stream, const Norm& norm,
                                     Rows& normalized) = 0;
  // The same sum as a branch. The router reads `routed_by`, a normalised activation that may be `in`.
  virtual void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) = 0;
  virtual ExpertTraffic expert_traffic() { return {}; }

  // For checks and benchmarks, outside a step. Values are row-major; writing sets `count`.
  virtual void write_rows(std::span<const float> values, Rows& rows) = 0;
  virtual std::vector<float> read_rows(const Rows& rows) = 0;
  // Bytes per second that a streaming read of memory far larger than any cache reaches.
  virtual double measure_read_ceiling() = 0;
  // Times the operations of the steps launched between these calls. No step is outstanding at either.
  virtual void start_profile() {}
  virtual std::vector<OperationTime> finish_profile() { return {}; }
  // How many steps so far were replayed from a recording.
  virtual int64_t replayed_steps() const { return 0; }
};

}  // namespace lockstep
