#include "backend/cpu/cpu_backend.h"

#include <algorithm>

#include "backend/cpu/attention/attention.h"
#include "backend/cpu/delta/delta_rule.h"
#include "backend/cpu/gemm/lookahead.h"
#include "backend/cpu/gemm/matrix.h"
#include "backend/cpu/mla/mla.h"
#include "backend/cpu/moe/moe.h"
#include "backend/cpu/residual/hyper_connections.h"
#include "backend/cpu/runtime/machine.h"
#include "backend/cpu/runtime/profile.h"
#include "backend/cpu/sampling/sampler.h"
#include "base/host_memory.h"
#include "base/parallel.h"

namespace lockstep {
namespace cpu {
namespace {

constexpr int kMaxThreads = 1024;
// What the workspace assumes of a product's input, since it is sized before any matrix is known.
constexpr int64_t kWideInput = 16384;
// Up to here, reading the weights is a large part of a product.
constexpr int64_t kMemoryBoundTokens = 16;
constexpr int64_t kPieceValues = 8192;

FloatRows floats_of(const Rows& rows) { return static_cast<const CpuRows&>(rows).floats(); }

FloatRows input(const Rows& rows, int64_t width) {
  if (rows.width != width) fail("an operation needs rows of {} values, not {}", width, rows.width);
  return floats_of(rows);
}

FloatRows input(const Rows& rows, int64_t count, int64_t width) {
  if (rows.count != count) fail("an operation needs {} rows, not {}", count, rows.count);
  return input(rows, width);
}

void check_room(const Rows& rows, int64_t count, int64_t width) {
  if (rows.width != width || count > rows.capacity) {
    fail("{} rows of {} values do not fit {} rows of {}", count, width, rows.capacity, rows.width);
  }
}

FloatRows output(Rows& rows, int64_t count, int64_t width) {
  check_room(rows, count, width);
  rows.count = static_cast<int>(count);
  return floats_of(rows);
}

void check_row(int64_t row, const Rows& rows) {
  if (row < 0 || row >= rows.count) fail("a step names row {} of {}", row, rows.count);
}

template <class Shape>
const Shape& layer_shape(const std::vector<Shape>& layers, int layer) {
  if (layer < 0 || layer >= std::ssize(layers)) fail("the cache has no layer {} among {}", layer, layers.size());
  return layers[layer];
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads) {}

  BackendInfo info() const override {
    const int threads = pool_.threads();
    return {.name = "cpu",
            .hardware =
                fmt::format("{}, {}, {} thread{}", processor_name(), kernels_.name, threads, threads == 1 ? "" : "s"),
            .numerics = "cpu-1",
            .preferred_step_rows = 240};
  }

  int64_t free_bytes() const override { return available_host_bytes(); }
  int64_t matrix_bytes(const MatrixSource& source) const override { return CpuMatrix::bytes_for(source); }
  int64_t grouped_bytes(const GroupShape& shape) const override { return CpuGroupedMatrix::bytes_for(shape); }
  int64_t experts_bytes(const ExpertsSource& source) const override { return CpuExperts::bytes_for(source); }
  int64_t rows_bytes(RowsKind /*kind*/, int capacity, int width) const override {
    return FloatRows::bytes_for(capacity, width);
  }
  int64_t page_bytes(const CacheShape& shape) const override { return CpuCache::page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return CpuCache::slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& shape, int step_rows) const override {
    return Multiplier::scratch_bytes(step_rows, kWideInput) +
           Attention::scratch_bytes(shape, step_rows, pool_.threads()) +
           LatentAttention::scratch_bytes(shape, step_rows, pool_.threads()) +
           DeltaRule::scratch_bytes(shape, step_rows);
  }
  int64_t experts_workspace_bytes(const ExpertsSource& source, int step_rows) const override {
    return ExpertMixer::scratch_bytes(source, step_rows);
  }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    const DefaultArithmetic arithmetic;
    return std::make_unique<CpuMatrix>(source, arena_, pool_);
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    const DefaultArithmetic arithmetic;
    return std::make_unique<CpuGroupedMatrix>(shape, values, arena_, pool_);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    const DefaultArithmetic arithmetic;
    return std::make_unique<CpuExperts>(source, arena_, pool_);
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override {
    return std::make_unique<CpuVector>(values);
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    if (capacity < 0 || width < 1) fail("cannot make {} rows of {} values", capacity, width);
    return std::make_unique<CpuRows>(kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    return std::make_unique<CpuCache>(shape, capacity);
  }

  void launch(const Step& step, int /*program_id*/, const std::function<void()>& program) override {
    steps_.launch(step, program);
  }
  StepResult collect() override { return steps_.collect(); }

  void embed(const Matrix& table, Rows& stream) override {
    const auto& matrix = static_cast<const CpuMatrix&>(table);
    const std::span tokens = steps_.tokens();
    for (const TokenId token : tokens) {
      if (token >= matrix.rows()) fail("token {} is outside a vocabulary of {}", token, matrix.rows());
    }
    const FloatRows out = output(stream, std::ssize(tokens), matrix.cols());
    for_rows("embed", out, [&](int64_t row) { matrix.unpack_row(tokens[row], out.row(row)); });
  }

  void normalize(const Rows& stream, const Norm& norm, Rows& normalized) override {
    const RowNorm row_norm(kernels_, norm, stream.width);
    const FloatRows in = floats_of(stream);
    const FloatRows out = output(normalized, in.count, in.width);
    for_rows("normalize", in, [&](int64_t row) { row_norm.apply(in.row(row), out.row(row)); });
  }

  void project(const Rows& in, const Matrix& matrix, Rows& out) override {
    const auto& weights = static_cast<const CpuMatrix&>(matrix);
    const FloatRows from = input(in, weights.cols());
    multiply("project", from, weights.products(output(out, in.count, weights.rows()), false));
  }

  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    const auto& weights = static_cast<const CpuMatrix&>(matrix);
    const FloatRows from = input(in, weights.cols());
    const Product product = weights.gated_product(output(out, in.count, weights.rows() / 2));
    multiply("project_gated", from, {&product, 1});
  }

  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& stream, const Norm& norm,
                             Rows& normalized) override {
    const auto& weights = static_cast<const CpuMatrix&>(matrix);
    const FloatRows from = input(in, weights.cols());
    multiply("project_add", from, weights.products(sum_rows(stream, in.count, weights.rows(), norm, normalized), true));
    normalize(stream, norm, normalized);
  }

  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override {
    const auto& weights = static_cast<const CpuGroupedMatrix&>(matrix);
    if (weights.cols() > in.width) fail("a grouped product reads {} values of rows of {}", weights.cols(), in.width);
    multiply("project_groups", floats_of(in), weights.products(output(out, in.count, weights.rows())));
  }

  // There are too few outputs to share panels among threads, so each is a dot product.
  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override {
    const FloatRows from = floats_of(in);
    const float* weights = CpuVector::values(&matrix, out.width * from.width, "an FP32 matrix");
    const FloatRows to = output(out, from.count, out.width);
    const auto multiply_one = [&](int64_t item, int) {
      const int64_t row = item / to.width;
      const int64_t column = item % to.width;
      to.row(row)[column] = kernels_.dot(weights + column * from.width, from.row(row), from.width);
    };
    profile_.time([&] { pool_.for_each(to.count * to.width, row_grain(from.width), multiply_one); },
                  [&] { return row_cost("project_floats", {.count = from.count + to.width, .width = from.width}); });
  }

  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override {
    const auto& layer = static_cast<const CpuExperts&>(experts);
    const FloatRows from = input(in, layer.routers.front().cols());
    const FloatRows routing = input(routed_by, from.count, from.width);
    const FloatRows to = output(branch, from.count, from.width);
    profile_.time([&] { mixer_.run(from, routing, layer, to, false); }, [&] { return mixer_.latest_cost(layer); });
  }

  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& stream, const Norm& norm,
                             Rows& normalized) override {
    const auto& layer = static_cast<const CpuExperts&>(experts);
    const FloatRows from = input(in, layer.routers.front().cols());
    const FloatRows sums = sum_rows(stream, in.count, in.width, norm, normalized);
    profile_.time([&] { mixer_.run(from, from, layer, sums, true); }, [&] { return mixer_.latest_cost(layer); });
    normalize(stream, norm, normalized);
  }

  void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) override {
    const auto& pages = static_cast<const CpuCache&>(cache);
    const AttentionShape& shape = layer_shape(pages.shape().attention_layers, weights.layer);
    const FloatRows from = sequence_rows(projected, shape.projected_width());
    const FloatRows to = output(out, from.count, shape.output_width());
    profile_.time([&] { attention_.run(steps_.step(), from, weights, pages, to); },
                  [&] { return attention_cost(steps_.step(), shape, pages.shape().kv_type); });
  }

  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override {
    const auto& pages = static_cast<const CpuCache&>(cache);
    const LatentShape& shape = layer_shape(pages.shape().latent_layers, weights.layer);
    const LatentRows rows{.queries = sequence_rows(queries, shape.query_width()),
                          .absorbed = sequence_rows(absorbed, shape.absorbed_width()),
                          .keys = sequence_rows(keys, shape.key_width()),
                          .out = output(out, queries.count, shape.absorbed_width())};
    profile_.time([&] { latent_attention_.run(steps_.step(), rows, weights, pages); },
                  [&] { return latent_cost(steps_.step(), shape); });
  }

  void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) override {
    run_delta_rule(projected, nullptr, weights, cache, out);
  }

  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override {
    run_delta_rule(projected, &gates, weights, cache, out);
  }

  void join_draft_input(const Rows& embedded_stream, const Norm& embedding_norm, const Rows& source_stream,
                        const Norm& source_norm, const Norm& hidden_norm, Rows& out) override {
    const std::vector<int32_t>& source_rows = steps_.step().source_rows;
    if (std::ssize(source_rows) != embedded_stream.count) fail("a draft step needs one source row for each token");
    for (const int32_t row : source_rows) check_row(row, source_stream);
    const FloatRows embedded = floats_of(embedded_stream);
    const FloatRows source = floats_of(source_stream);
    const RowNorm for_embedding(kernels_, embedding_norm, embedded.width);
    const RowNorm for_source(kernels_, source_norm, source.width);
    const RowNorm for_hidden(kernels_, hidden_norm, source.width);
    const FloatRows joined = output(out, embedded.count, embedded.width + source.width);
    for_rows("join_draft_input", joined, [&](int64_t row) {
      float* hidden = joined.row(row) + embedded.width;
      for_embedding.apply(embedded.row(row), joined.row(row));
      for_source.apply(source.row(source_rows[row]), hidden);
      for_hidden.apply(hidden, hidden);
    });
  }

  void select_outputs(const Rows& normalized, int first, int count, Rows& selected) override {
    const std::span wanted = steps_.outputs(first, count);
    for (const StepOutput& one : wanted) check_row(one.row, normalized);
    const FloatRows from = floats_of(normalized);
    const FloatRows to = output(selected, count, from.width);
    for_rows("select_outputs", to, [&](int64_t row) { std::copy_n(from.row(wanted[row].row), to.width, to.row(row)); });
  }

  void sample(const Rows& logits, int first) override {
    profile_.time([&] { steps_.sample(floats_of(logits), first); },
                  [&] { return row_cost("sample", floats_of(logits)); });
  }

  void scale(Rows& rows, float factor) override {
    for_pieces("scale", floats_of(rows), [&](float* values, int64_t count) { scale_values(factor, values, count); });
  }

  void soft_cap(Rows& rows, float cap) override {
    if (!(cap > 0)) fail("values cannot be capped at {}", cap);
    for_pieces("soft_cap", floats_of(rows),
               [&](float* values, int64_t count) { kernels_.soft_cap(cap, values, count); });
  }

  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    const FloatRows sums = floats_of(branch);
    const FloatRows added = input(other, sums.count, sums.width);
    const RowNorm for_branch(kernels_, norm, sums.width);
    const RowNorm for_other(kernels_, other_norm, sums.width);
    for_rows("merge_branches", sums, [&](int64_t row) {
      for_branch.apply(sums.row(row), sums.row(row));
      for_other.add(added.row(row), sums.row(row));
    });
  }

  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& stream, float factor, const Norm& norm,
                  Rows& normalized) override {
    const FloatRows added = floats_of(branch);
    const FloatRows sums = input(stream, added.count, added.width);
    const RowNorm for_branch(kernels_, branch_norm, sums.width);
    const RowNorm for_stream(kernels_, norm, sums.width);
    const FloatRows out = output(normalized, sums.count, sums.width);
    for_rows("add_branch", sums, [&](int64_t row) {
      for_branch.add(added.row(row), sums.row(row));
      scale_values(factor, sums.row(row), sums.width);
      for_stream.apply(sums.row(row), out.row(row));
    });
  }

  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& stream, const Norm& norm,
                      Rows& normalized) override {
    const FloatRows all = input(streams, int64_t{kStreams} * stream.width);
    const FloatRows mixings = weights != nullptr ? input(mixing, all.count, kMixingWidth) : FloatRows();
    const StreamGatherer gatherer(kernels_, weights, stream.width);
    const RowNorm for_stream(kernels_, norm, stream.width);
    check_room(normalized, all.count, stream.width);
    const FloatRows sums = output(stream, all.count, stream.width);
    const FloatRows out = output(normalized, all.count, stream.width);
    for_rows("gather_streams", all, [&](int64_t row) {
      gatherer.apply(all.row(row), mixings.row(row), sums.row(row));
      for_stream.apply(sums.row(row), out.row(row));
    });
  }

  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    const FloatRows added = floats_of(branch);
    const FloatRows mixings = mixing != nullptr ? input(*mixing, added.count, kMixingWidth) : FloatRows();
    if (mixing != nullptr) input(streams, added.count, kStreams * added.width);
    const FloatRows all = output(streams, added.count, kStreams * added.width);
    for_rows("scatter_streams", all,
             [&](int64_t row) { scatter_to_streams(added.row(row), mixings.row(row), added.width, all.row(row)); });
  }

  void write_rows(std::span<const float> values, Rows& rows) override {
    const FloatRows to = output(rows, std::ssize(values) / rows.width, rows.width);
    for (int64_t row = 0; row < to.count; ++row) std::copy_n(&values[row * to.width], to.width, to.row(row));
  }
  std::vector<float> read_rows(const Rows& rows) override {
    const FloatRows from = floats_of(rows);
    std::vector<float> values(from.count * from.width);
    for (int64_t row = 0; row < from.count; ++row) std::copy_n(from.row(row), from.width, &values[row * from.width]);
    return values;
  }
  double measure_read_ceiling() override { return measure_read_speed(processor_); }
  void start_profile() override { profile_.start(); }
  std::vector<OperationTime> finish_profile() override { return profile_.finish(); }

 private:
  template <class Body>
  void for_rows(const char* name, const FloatRows& rows, const Body& body) {
    profile_.time([&] { pool_.for_each(rows.count, row_grain(rows.width), [&](int64_t row, int) { body(row); }); },
                  [&] { return row_cost(name, rows); });
  }

  // One row of logits is wide enough to share among threads.
  template <class Body>
  void for_pieces(const char* name, const FloatRows& rows, const Body& body) {
    const int64_t pieces = ceil_div(rows.width, kPieceValues);
    const auto run_piece = [&](int64_t item, int) {
      const int64_t first = item % pieces * kPieceValues;
      body(rows.row(item / pieces) + first, std::min(kPieceValues, rows.width - first));
    };
    profile_.time([&] { pool_.for_each(rows.count * pieces, row_grain(rows.width), run_piece); },
                  [&] { return row_cost(name, rows); });
  }

  void run_delta_rule(const Rows& projected, const Rows* gates, const DeltaWeights& weights, Cache& cache, Rows& out) {
    const auto& slots = static_cast<const CpuCache&>(cache);
    const DeltaShape& shape = layer_shape(slots.shape().delta_layers, weights.layer);
    if (shape.has_channel_decay() != (gates != nullptr)) {
      fail("delta layer {} has a decay for each {}", weights.layer, gates != nullptr ? "head" : "channel");
    }
    const FloatRows from = sequence_rows(projected, shape.projected_width());
    const FloatRows gate_rows =
        gates != nullptr ? sequence_rows(*gates, int64_t{2} * shape.output_width()) : FloatRows();
    const FloatRows to = output(out, from.count, shape.output_width());
    profile_.time([&] { delta_rule_.run(steps_.step(), from, gate_rows, weights, slots, to); },
                  [&] { return delta_cost(steps_.step(), shape); });
  }

  void multiply(const char* name, const FloatRows& in, std::span<const Product> products) {
    pool_.set_read_ahead(in.count <= kMemoryBoundTokens ? lookahead_.advance(products, pool_) : nullptr);
    profile_.time([&] { multiplier_.run(in, products); }, [&] { return product_cost(name, products); });
  }

  // The stream that an operation adds to. It also checks the norm that follows, so that a refusal writes nothing.
  static FloatRows sum_rows(const Rows& stream, int count, int64_t width, const Norm& norm, const Rows& normalized) {
    if (stream.count != count) fail("cannot add {} rows to {}", count, stream.count);
    check_room(normalized, count, width);
    CpuVector::values(norm.weight, width, "a norm's weight");
    return input(stream, width);
  }

  FloatRows sequence_rows(const Rows& rows, int64_t width) const {
    const Step& step = steps_.step();
    const size_t covered = step.sequences.empty() ? 0 : step.tokens.size();
    if (static_cast<size_t>(rows.count) != covered) fail("{} rows cannot serve {} tokens", rows.count, covered);
    return input(rows, width);
  }

  const Kernels& kernels_;
  Lookahead lookahead_;  // outlives the workers, which read it
  ThreadPool pool_;
  const Processor processor_{kernels_, pool_};
  Arena arena_;
  Profile profile_;
  StepQueue steps_{pool_};
  Multiplier multiplier_{processor_};
  TileRunner tile_runner_{processor_};
  Attention attention_{processor_, tile_runner_};
  LatentAttention latent_attention_{processor_, tile_runner_};
  DeltaRule delta_rule_{processor_};
  ExpertMixer mixer_{processor_, multiplier_};
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options) {
  if (options.threads > cpu::kMaxThreads) {
    fail<UsageError>("{} threads were asked for; the limit is {}", options.threads, cpu::kMaxThreads);
  }
  return std::make_unique<cpu::CpuBackend>(cpu::choose_kernels(options.instruction_set),
                                           options.threads > 0 ? options.threads : available_cores());
}

}  // namespace lockstep
