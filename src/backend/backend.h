#pragma once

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
};

// down * (silu(gate * x) * (up * x))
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
  MatrixView shared_router;  // [1, hidden]; the shared expert's weight is the sigmoid of its product
  // With a host tier: how many routed experts the device holds, the rest being fetched as needed. 0 is all.
  int resident = 0;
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
};

struct DeltaWeights {
  int layer = 0;                       // among the cache's delta layers
  const Vector* conv = nullptr;        // [conv_width, kConvTaps], the last tap for the current token
  const Vector* decay_rate = nullptr;  // -exp(A_log), per value head
  const Vector* decay_bias = nullptr;  // dt_bias
  Norm output_norm;                    // per head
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
  virtual int64_t rows_bytes(RowsKind kind, int capacity, int width) const = 0;
  virtual int64_t page_bytes(const CacheShape& shape) const = 0;
  virtual int64_t slot_bytes(const CacheShape& shape) const = 0;
  virtual int64_t workspace_bytes(const CacheShape& shape, int step_rows) const = 0;

  // The source's memory must outlive the matrix: a back end may compute straight from it.
  virtual std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) = 0;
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
  // A normalised activation can be read only by the project operations and select_outputs.
  virtual void normalize(const Rows& stream, const Norm& norm, Rows& normalized) = 0;
  // out = in * matrix^T + bias, into rows of either kind.
  virtual void project(const Rows& in, const Matrix& matrix, Rows& out) = 0;
  // out = silu(gate) * up
  virtual void project_gated(const Rows& in, const Matrix& matrix, Rows& out) = 0;
  // stream += in * matrix^T + bias, then normalize(stream, norm, normalized).
  virtual void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& stream, const Norm& norm,
                                     Rows& normalized) = 0;
  // Query and key norms, RoPE, the cache write, attention over keys and values as stored, and the gate.
  virtual void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) = 0;
  // Convolution, SiLU, the gated delta rule, then rmsnorm(o) * silu(z) per head.
  virtual void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) = 0;
  // A draft head's input: [embedding_norm(embedded) | hidden_norm(source_norm(source[step.source_rows]))].
  virtual void join_draft_input(const Rows& embedded_stream, const Norm& embedding_norm, const Rows& source_stream,
                                const Norm& source_norm, const Norm& hidden_norm, Rows& out) = 0;
  // Copies the rows named by the step's outputs [first, first + count).
  virtual void select_outputs(const Rows& normalized, int first, int count, Rows& selected) = 0;
  // Row i of `logits` serves output first + i.
  virtual void sample(const Rows& logits, int first) = 0;

  // Expert layers, which a back end may leave out. All layers share the workspace of the largest.
  virtual int64_t experts_bytes(const ExpertsSource& /*source*/) const { refuse_experts(); }
  virtual int64_t experts_workspace_bytes(const ExpertsSource& /*source*/, int /*step_rows*/) const { return 0; }
  virtual std::unique_ptr<Experts> make_experts(const ExpertsSource& /*source*/) { refuse_experts(); }
  // stream += the weighted outputs of the chosen experts, best first, then of the shared one; then normalize.
  // `in` is a normalised activation, and other rows than `normalized`.
  virtual void experts_add_normalize(const Rows& /*in*/, const Experts& /*experts*/, Rows& /*stream*/,
                                     const Norm& /*norm*/, Rows& /*normalized*/) {
    refuse_experts();
  }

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

 private:
  [[noreturn]] void refuse_experts() const {
    throw Error("the " + info().name + " back end does not run expert layers");
  }
};

}  // namespace lockstep
