#include "backend/cpu/operations.h"

#include <algorithm>
#include <array>
#include <optional>

#include "backend/common/adapters.h"
#include "backend/common/ngrams.h"
#include "backend/common/validation.h"
#include "backend/cpu/attention/attention.h"
#include "backend/cpu/attention/indexed_attention.h"
#include "backend/cpu/delta/delta_rule.h"
#include "backend/cpu/gemm/matrix.h"
#include "backend/cpu/lora/lora.h"
#include "backend/cpu/mla/mla.h"
#include "backend/cpu/moe/moe.h"
#include "backend/cpu/residual/gated_streams.h"
#include "backend/cpu/residual/hyper_connections.h"
#include "backend/cpu/vision/vision.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep::cpu {
namespace {

using enum RowsKind;

// What the workspace assumes of a GEMM's input, since it is sized before any matrix is known.
constexpr int64_t kWideInput = 16384;
// Up to here, reading the weights is a large part of a GEMM.
constexpr int64_t kMemoryBoundTokens = 16;
constexpr int64_t kPieceValues = 8192;
constexpr int64_t kLeastPieceLogits = 4096;

FloatRows gemm_input(const Rows& rows, const CpuMatrix& matrix) {
  refuse_kind(rows, kFloat);
  return input(rows, rows.kind, rows.count, matrix.cols());
}

void check_row(int64_t row, const Rows& rows) {
  if (row < 0 || row >= rows.count) fail("a step names row {} of {}", row, rows.count);
}

template <class Shape>
const Shape& layer_shape(const std::vector<Shape>& layers, int layer) {
  if (layer < 0 || layer >= std::ssize(layers)) fail("the cache has no layer {} among {}", layer, layers.size());
  return layers[layer];
}

class CpuOperations final : public Operations {
 public:
  CpuOperations(Processor processor, HostSteps& steps, Profile& profile, Lookahead& lookahead)
      : processor_(processor), steps_(steps), profile_(profile), lookahead_(lookahead) {}

  VisionOperations* vision() override { return vision_.get(); }

  void embed(const Matrix& table, Rows& residual) override {
    const auto& matrix = static_cast<const CpuMatrix&>(table);
    const std::span tokens = steps_.tokens();
    for (const TokenId token : tokens) {
      if (token >= matrix.rows()) fail("token {} is outside a vocabulary of {}", token, matrix.rows());
    }
    const FloatRows out = output(residual, kFloat, std::ssize(tokens), matrix.cols());
    for_rows("embed", out, [&](int64_t row) { matrix.unpack_row(tokens[row], out.row(row)); });
  }

  void place_embeddings(Rows& residual) override {
    const Step& step = steps_.step();
    validate_embeddings(step, residual);
    const FloatRows out = input(residual, kFloat);
    for (int64_t i = 0; i < std::ssize(step.embedded_rows); ++i) {
      std::copy_n(&step.embeddings[i * step.embedding_parts * out.width], out.width, out.row(step.embedded_rows[i]));
    }
  }

  void join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                        const Norm& hidden_norm, Rows& out) override {
    const std::vector<int32_t>& source_rows = steps_.step().source_rows;
    if (std::ssize(source_rows) != embedded.count) fail("a draft step needs one source row for each token");
    for (const int32_t row : source_rows) check_row(row, source);
    const FloatRows left = input(embedded, kFloat);
    const FloatRows right = input(source, kFloat);
    const RowNorm for_embedding(kernels_, embedding_norm, embedded.width);
    const RowNorm for_source(kernels_, source_norm, source.width);
    const RowNorm for_hidden(kernels_, hidden_norm, source.width);
    const FloatRows joined = output(out, kActivation, embedded.count, embedded.width + source.width);
    for_rows("join_draft_input", joined, [&](int64_t row) {
      float* hidden = joined.row(row) + embedded.width;
      for_embedding.apply(left.row(row), joined.row(row));
      for_source.apply(right.row(source_rows[row]), hidden);
      for_hidden.apply(hidden, hidden);
    });
  }

  void gate_embeddings(const Rows& context, const Norm& norm, const Rows& embedded, float factor, int part,
                       Rows& gate) override {
    validate_parts(context, embedded, part, gate);
    const RowNorm for_context(kernels_, norm, gate.width);
    const FloatRows contexts = input(context, kActivation);
    const FloatRows embeddings = input(embedded, kFloat);
    const FloatRows gates = input(gate, kActivation);
    const FloatRows sums = FloatRows::in(layer_inputs_, gates.count, gates.width);
    for_rows("gate_embeddings", gates, [&](int64_t row) {
      std::copy_n(embeddings.row(row) + part * gates.width, gates.width, sums.row(row));
      scale_values(factor, sums.row(row), gates.width);
      for_context.add(contexts.row(row) + part * gates.width, sums.row(row));
      kernels_.gate({Activation::kGelu}, gates.row(row), sums.row(row), gates.row(row), gates.width);
    });
  }

  void project(const Rows& in, const Matrix& matrix, Rows& out) override {
    const auto& weights = static_cast<const CpuMatrix&>(matrix);
    const FloatRows from = gemm_input(in, weights);
    refuse_kind(out, kNormalized);
    const Adapters* adapters = adapters_for(in, weights);
    const FloatRows to = output(out, out.kind, in.count, weights.rows());
    multiply("project", from, side_by_side(weights.parts(), to));
    add_updates(adapters, from, to);
  }

  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    const auto& weights = static_cast<const CpuMatrix&>(matrix);
    const FloatRows from = gemm_input(in, weights);
    const Adapters* adapters = adapters_for(in, weights);
    const Gemm gemm = weights.gated_gemm(output(out, kActivation, in.count, weights.rows() / 2));
    if (adapters == nullptr) return multiply("project_gated", from, {&gemm, 1});
    const FloatRows ungated = lora_runner_.ungated_rows(gemm.out);
    multiply("project_gated", from, side_by_side(weights.parts(), ungated));
    add_updates(adapters, from, ungated);
    lora_runner_.gate(gemm.gating, ungated, gemm.out);
  }

  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                             Rows& normalized) override {
    const auto& weights = static_cast<const CpuMatrix&>(matrix);
    const FloatRows from = gemm_input(in, weights);
    const Adapters* adapters = adapters_for(in, weights);
    const FloatRows sums = sum_rows(in, residual, weights.rows(), norm, normalized);
    multiply("project_add", from, side_by_side(weights.parts(), sums, true));
    add_updates(adapters, from, sums);
    normalize(residual, norm, normalized);
  }

  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override {
    const auto& weights = static_cast<const CpuGroupedMatrix&>(matrix);
    if (weights.cols() > in.width) fail("a grouped GEMM reads {} values of rows of {}", weights.cols(), in.width);
    const FloatRows from = input(in, kActivation);
    multiply("project_groups", from, weights.gemms(output(out, kActivation, in.count, weights.rows())));
  }

  // There are too few outputs to share panels among threads, so each is a dot product.
  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override {
    const FloatRows from = input(in, kFloat);
    const float* weights = CpuVector::values(&matrix, out.width * from.width, "an FP32 matrix");
    const FloatRows to = output(out, kFloat, from.count, out.width);
    const auto multiply_one = [&](int64_t item, int) {
      const int64_t row = item / to.width;
      const int64_t column = item % to.width;
      to.row(row)[column] = kernels_.dot(weights + column * from.width, from.row(row), from.width);
    };
    profile_.time([&] { pool_.for_each(to.count * to.width, row_grain(from.width), multiply_one); },
                  [&] { return row_cost("project_floats", {.count = from.count + to.width, .width = from.width}); });
  }

  void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) override {
    attend_shared(projected, projected, weights, true, cache, out);
  }

  void attend_shared(const Rows& queries, const Rows& projected, const AttentionWeights& weights, bool is_last,
                     Cache& cache, Rows& out) override {
    const auto& pages = static_cast<const CpuCache&>(cache);
    const AttentionShape& shape = layer_shape(pages.shape().attention_layers, weights.layer);
    const FloatRows from = sequence_rows(projected, shape.projected_width());
    const FloatRows asked = &queries == &projected ? from : sequence_rows(queries, shape.query_width());
    const FloatRows to = output(out, kActivation, from.count, shape.output_width());
    profile_.time([&] { attention_.run(steps_.step(), asked, from, weights, is_last, pages, to); },
                  [&] { return attention_cost(steps_.step(), shape, pages.shape().kv_type); });
  }

  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override {
    const auto& pages = static_cast<const CpuCache&>(cache);
    const LatentShape& shape = layer_shape(pages.shape().latent_layers, weights.layer);
    const LatentRows rows{.queries = sequence_rows(queries, shape.query_width()),
                          .absorbed = sequence_rows(absorbed, shape.absorbed_width()),
                          .keys = sequence_rows(keys, shape.key_width()),
                          .out = output(out, kActivation, queries.count, shape.absorbed_width())};
    profile_.time([&] { latent_attention_.run(steps_.step(), rows, weights, pages); },
                  [&] { return latent_cost(steps_.step(), shape); });
  }

  void attend_indexed(const Rows& projected, const IndexedWeights& weights, Cache& cache, Rows& out) override {
    const auto& pages = static_cast<const CpuCache&>(cache);
    const IndexedShape& shape = layer_shape(pages.shape().indexed_layers, weights.layer);
    const FloatRows from = sequence_rows(projected, shape.projected_width());
    const FloatRows to = output(out, kActivation, from.count, shape.attention.output_width());
    profile_.time([&] { indexed_attention_.run(steps_.step(), from, weights, pages, to); },
                  [&] { return indexed_cost(steps_.step(), shape); });
  }

  void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) override {
    run_delta_rule(projected, nullptr, weights, cache, out);
  }

  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override {
    run_delta_rule(projected, &gates, weights, cache, out);
  }

  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override {
    const auto& layer = static_cast<const CpuExperts&>(experts);
    const FloatRows from = input(in, kNormalized, in.count, layer.hidden());
    const FloatRows routing = input(routed_by, kNormalized, from.count, from.width);
    const FloatRows to = output(branch, kFloat, from.count, from.width);
    run_experts(from, routing, layer, to, false);
  }

  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                             Rows& normalized) override {
    const auto& layer = static_cast<const CpuExperts&>(experts);
    const FloatRows from = input(in, kNormalized, in.count, layer.hidden());
    const FloatRows sums = sum_rows(in, residual, in.width, norm, normalized);
    run_experts(from, from, layer, sums, true);
    normalize(residual, norm, normalized);
  }

  void normalize(const Rows& residual, const Norm& norm, Rows& normalized) override {
    const RowNorm row_norm(kernels_, norm, residual.width);
    const FloatRows in = input(residual, kFloat);
    const FloatRows out = output(normalized, kNormalized, in.count, in.width);
    for_rows("normalize", in, [&](int64_t row) { row_norm.apply(in.row(row), out.row(row)); });
  }

  void scale(Rows& residual, float factor) override {
    for_pieces("scale", input(residual, kFloat),
               [&](float* values, int64_t count) { scale_values(factor, values, count); });
  }

  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    const FloatRows sums = input(branch, kFloat);
    const FloatRows added = input(other, kFloat, sums.count, sums.width);
    const RowNorm for_branch(kernels_, norm, sums.width);
    const RowNorm for_other(kernels_, other_norm, sums.width);
    for_rows("merge_branches", sums, [&](int64_t row) {
      for_branch.apply(sums.row(row), sums.row(row));
      for_other.add(added.row(row), sums.row(row));
    });
  }

  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                  Rows& normalized) override {
    const FloatRows added = input(branch, kFloat);
    const FloatRows sums = input(residual, kFloat, added.count, added.width);
    const RowNorm for_branch(kernels_, branch_norm, sums.width);
    const RowNorm for_residual(kernels_, norm, sums.width);
    const FloatRows out = output(normalized, kNormalized, sums.count, sums.width);
    for_rows("add_branch", sums, [&](int64_t row) {
      for_branch.add(added.row(row), sums.row(row));
      scale_values(factor, sums.row(row), sums.width);
      for_residual.apply(sums.row(row), out.row(row));
    });
  }

  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual, const Norm& norm,
                      Rows& normalized) override {
    const FloatRows all = input(streams, kFloat, streams.count, int64_t{kStreams} * residual.width);
    const FloatRows mixings = weights != nullptr ? input(mixing, kFloat, all.count, kMixingWidth) : FloatRows();
    const StreamGatherer gatherer(kernels_, weights, residual.width);
    const RowNorm for_residual(kernels_, norm, residual.width);
    require_room(normalized, kNormalized, all.count, residual.width);
    const FloatRows sums = output(residual, kFloat, all.count, residual.width);
    const FloatRows out = output(normalized, kNormalized, all.count, residual.width);
    for_rows("gather_streams", all, [&](int64_t row) {
      gatherer.apply(all.row(row), mixings.row(row), sums.row(row));
      for_residual.apply(sums.row(row), out.row(row));
    });
  }

  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    const FloatRows added = input(branch, kFloat);
    const FloatRows mixings = mixing != nullptr ? input(*mixing, kFloat, added.count, kMixingWidth) : FloatRows();
    if (mixing != nullptr) input(streams, kFloat, added.count, kStreams * added.width);
    const FloatRows all = output(streams, kFloat, added.count, kStreams * added.width);
    for_rows("scatter_streams", all,
             [&](int64_t row) { scatter_to_streams(added.row(row), mixings.row(row), added.width, all.row(row)); });
  }

  void start_streams(const StreamParts& parts, const Rows* common, Rows& streams, const Norm& norm,
                     Rows& normed) override {
    const int64_t count = parts[0]->count;
    const int64_t width = parts[0]->width;
    std::array<FloatRows, kStreams> from;
    std::ranges::transform(parts, from.begin(), [&](const Rows* part) { return input(*part, kFloat, count, width); });
    const FloatRows addend = common != nullptr ? input(*common, kFloat, count, width) : FloatRows();
    write_streams("start_streams", count, width, streams, norm, normed, [&](int64_t row, float* all) {
      for (const FloatRows& part : from) {
        for (int64_t i = 0; i < width; ++i) *all++ = part.row(row)[i] + (common != nullptr ? addend.row(row)[i] : 0);
      }
    });
  }

  void add_to_streams(const Rows& branch, const Rows& low, Rows& streams, const Norm& norm, Rows& normed) override {
    const FloatRows added = input(branch, kFloat);
    const FloatRows logits = input(low, kActivation, added.count, std::max(low.width, kStreams));
    input(streams, kFloat, added.count, kStreams * added.width);
    write_streams("add_to_streams", added.count, added.width, streams, norm, normed, [&](int64_t row, float* all) {
      cpu::add_to_streams(added.row(row), logits.row(row) + logits.width - kStreams, added.width, all);
    });
  }

  void blend_streams(const Rows& normed, const Rows& low, const GroupedMatrix& up, Rows* blended,
                     Rows& input) override {
    const auto& matrix = static_cast<const CpuGroupedMatrix&>(up);
    validate_blend(normed, low, matrix.shape(), blended, input);
    const FloatRows all = cpu::input(normed, kActivation);
    const FloatRows logits = cpu::input(low, kActivation);
    const FloatRows activated = FloatRows::in(activated_, all.count, matrix.cols());
    const FloatRows gates = FloatRows::in(gates_, all.count, all.width);
    for_rows("blend_streams", activated,
             [&](int64_t row) { activate_low(logits.row(row), activated.width, activated.row(row)); });
    multiply("project_groups", activated, matrix.gemms(gates));
    const FloatRows mean = output(input, kNormalized, all.count, input.width);
    const FloatRows copy = blended != nullptr ? output(*blended, kFloat, all.count, input.width) : FloatRows();
    for_rows("blend_streams", all, [&](int64_t row) {
      cpu::blend_streams(kernels_, all.row(row), gates.row(row), mean.width, mean.row(row));
      std::copy_n(mean.row(row), copy.width, copy.row(row));
    });
  }

  void join_draft_stream(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                         int stream, Rows& left, Rows& right) override {
    validate_draft_stream(steps_.step(), embedded, source, stream, left, right);
    const std::vector<int32_t>& source_rows = steps_.step().source_rows;
    for (const int32_t row : source_rows) check_row(row, source);
    const FloatRows own = input(embedded, kFloat);
    const FloatRows earlier = input(source, kFloat);
    const RowNorm for_embedding(kernels_, embedding_norm, own.width);
    const StreamNorm for_source(kernels_, source_norm, own.width);
    const FloatRows first = output(left, kActivation, own.count, left.width);
    const FloatRows second = output(right, kActivation, own.count, right.width);
    for_rows("join_draft_stream", own, [&](int64_t row) {
      for_embedding.apply(own.row(row), first.row(row));
      for_source.apply(stream, earlier.row(source_rows[row]) + stream * own.width,
                       second.row(row) + second.width - own.width);
    });
  }

  void look_up_ngrams(const NgramWeights& weights, Cache& cache, Rows& out) override {
    const auto& slots = static_cast<const CpuCache&>(cache);
    validate_lookup(layer_shape(slots.shape().ngram_layers, weights.layer), weights.table, out.width);
    const FloatRows to = output(out, kActivation, std::ssize(steps_.tokens()), out.width);
    profile_.time([&] { ngrams_.look_up(steps_.step(), steps_.tokens(), weights, slots, to); },
                  [&] { return row_cost("look_up_ngrams", to); });
  }

  void add_ngrams(const Rows& projected, const NgramWeights& weights, Cache& cache, Rows& streams, const Norm& norm,
                  Rows& normed) override {
    const auto& slots = static_cast<const CpuCache&>(cache);
    const NgramShape& shape = layer_shape(slots.shape().ngram_layers, weights.layer);
    const FloatRows from = sequence_rows(projected, shape.projected_width());
    const FloatRows queries = sequence_rows(normed, int64_t{kStreams} * shape.width);
    const FloatRows all = input(streams, kFloat, from.count, queries.width);
    const StreamNorm for_streams(kernels_, norm, shape.width);
    profile_.time([&] { ngrams_.add(steps_.step(), from, queries, weights, slots, all); },
                  [&] { return row_cost("add_ngrams", all); });
    for_rows("normalize", all, [&](int64_t row) { for_streams.apply(all.row(row), queries.row(row)); });
  }

  void keep_hidden(const Rows& residual, const Norm& norm) override {
    validate_hidden_rows(steps_.step(), residual);
    const std::vector<int32_t>& rows = steps_.step().hidden_rows;
    if (rows.empty()) return;
    std::optional<RowNorm> row_norm;
    if (norm.weight != nullptr) row_norm.emplace(kernels_, norm, residual.width);
    const FloatRows in = input(residual, kFloat);
    std::vector<float>& hidden = steps_.result().hidden;
    hidden.resize(rows.size() * in.width);
    const FloatRows out{hidden.data(), std::ssize(rows), in.width, in.width};
    for_rows("keep_hidden", out, [&](int64_t i) {
      std::copy_n(in.row(rows[i]), in.width, out.row(i));
      if (row_norm) row_norm->apply(out.row(i), out.row(i));
    });
  }

  void hold_rows(const Rows& normalized, Rows& held) override {
    const Step& step = steps_.step();
    const FloatRows to = output(held, kNormalized, validate_holds(step, normalized, held), normalized.width);
    const FloatRows from = input(normalized, kNormalized);
    for (const RowHold& hold : step.holds) std::copy_n(from.row(hold.row), to.width, to.row(hold.place));
  }

  void select_outputs(const Rows& normalized, const Rows* held, int first, int count, Rows& selected) override {
    const std::span wanted = outputs_of(steps_.step(), first, count);
    validate_selection(wanted, normalized, held);
    const FloatRows from = input(normalized, kNormalized);
    const FloatRows earlier = held != nullptr ? input(*held, kNormalized) : FloatRows{};
    const FloatRows to = output(selected, kNormalized, count, from.width);
    for_rows("select_outputs", to, [&](int64_t index) {
      const int row = wanted[index].row;
      std::copy_n(row >= 0 ? from.row(row) : earlier.row(held_row(row)), to.width, to.row(index));
    });
  }

  void soft_cap(Rows& logits, float cap) override {
    if (!(cap > 0)) fail("values cannot be capped at {}", cap);
    for_pieces("soft_cap", input(logits, kFloat),
               [&](float* values, int64_t count) { kernels_.soft_cap(cap, values, count); });
  }

  void count_tokens(Rows& counts) override {
    const Step& step = steps_.step();
    const FloatRows rows = output(counts, kFloat, validate_count_updates(step, counts), counts.width);
    for (const CountUpdate& update : step.count_updates) {
      update_counts(update, steps_.counted_tokens(), std::span(rows.row(update.place), rows.width));
    }
  }

  // Shares the outputs among threads, or the vocabulary when there are too few outputs for that.
  void sample(const Rows& logits, const Rows* counts, int first) override {
    const FloatRows rows = input(logits, kFloat);
    const Step& step = steps_.step();
    StepResult& result = steps_.result();
    const std::span wanted = outputs_of(step, first, rows.count);
    validate_counts(wanted, logits, counts);
    if (step.keep_logits) result.logits.resize(step.outputs.size() * rows.width);
    const int64_t pieces = std::min<int64_t>(pool_.threads(), ceil_div(rows.width, kLeastPieceLogits));
    const auto spread = [&](const auto& work) { pool_.for_each(pieces, 1, [&](int64_t piece, int) { work(piece); }); };
    const bool is_few = rows.count == 1 || 2 * rows.count <= pieces;
    const auto sample_row = [&](int64_t index, int thread) {
      const std::span<const float> row(rows.row(index), rows.width);
      std::span<const float> counted;
      if (wanted[index].counts >= 0) counted = std::span(input(*counts, kFloat).row(wanted[index].counts), rows.width);
      result.samples[first + index] = is_few ? shared_sampler_.sample(wanted[index], step, row, counted, pieces, spread)
                                             : samplers_[thread].sample(wanted[index], step, row, counted);
      if (step.keep_logits) std::ranges::copy(row, &result.logits[(first + index) * rows.width]);
    };
    // A loop no longer than its grain stays on this thread, which leaves the pool free for `spread`.
    profile_.time([&] { pool_.for_each(rows.count, is_few ? rows.count : row_grain(rows.width), sample_row); },
                  [&] { return row_cost("sample", rows); });
  }

 private:
  void run_experts(const FloatRows& in, const FloatRows& routed_by, const CpuExperts& layer, const FloatRows& out,
                   bool accumulate) {
    profile_.time([&] { moe_runner_.run(in, routed_by, layer, out, accumulate); },
                  [&] { return moe_runner_.latest_cost(layer); });
    steps_.keep_routed_experts(static_cast<int>(in.count), layer.shape().active,
                               [&](int row, int rank) { return moe_runner_.latest_choice(layer, row, rank); });
  }

  template <class Body>
  void for_rows(const char* name, const FloatRows& rows, const Body& body) {
    profile_.time([&] { pool_.for_each(rows.count, row_grain(rows.width), [&](int64_t row, int) { body(row); }); },
                  [&] { return row_cost(name, rows); });
  }

  // `write(row, streams)` sets or changes one token's streams of that width.
  template <class Write>
  void write_streams(const char* name, int64_t count, int64_t width, Rows& streams, const Norm& norm, Rows& normed,
                     const Write& write) {
    const StreamNorm for_streams(kernels_, norm, width);
    require_room(normed, kActivation, count, kStreams * width);
    const FloatRows all = output(streams, kFloat, count, kStreams * width);
    const FloatRows out = output(normed, kActivation, count, all.width);
    for_rows(name, all, [&](int64_t row) {
      write(row, all.row(row));
      for_streams.apply(all.row(row), out.row(row));
    });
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
    const FloatRows to = output(out, kActivation, from.count, shape.output_width());
    profile_.time([&] { delta_rule_.run(steps_.step(), from, gate_rows, weights, slots, to); },
                  [&] { return delta_cost(steps_.step(), shape); });
  }

  void multiply(const char* name, const FloatRows& in, std::span<const Gemm> gemms) {
    pool_.set_read_ahead(in.count <= kMemoryBoundTokens ? lookahead_.advance(gemms, pool_) : nullptr);
    profile_.time([&] { gemm_runner_.run(in, gemms); }, [&] { return gemm_cost(name, gemms); });
  }

  const Adapters* adapters_for(const Rows& in, const CpuMatrix& matrix) const {
    return adapters_to_apply(steps_.step(), matrix, in, matrix.rows());
  }

  void add_updates(const Adapters* adapters, const FloatRows& in, const FloatRows& out) {
    if (adapters == nullptr) return;
    profile_.time([&] { lora_runner_.add_updates(steps_.step(), *adapters, in, out); },
                  [&] { return row_cost("lora", out); });
  }

  // The residual that an operation adds to. It also checks the norm that follows, so that a refusal writes nothing.
  static FloatRows sum_rows(const Rows& in, const Rows& residual, int64_t width, const Norm& norm,
                            const Rows& normalized) {
    require_distinct(in, normalized);
    require_room(normalized, kNormalized, in.count, width);
    CpuVector::values(norm.weight, width, "a norm's weight");
    return input(residual, kFloat, in.count, width);
  }

  FloatRows sequence_rows(const Rows& rows, int64_t width) const {
    const Step& step = steps_.step();
    const size_t covered = step.sequences.empty() ? 0 : step.tokens.size();
    if (static_cast<size_t>(rows.count) != covered) fail("{} rows cannot serve {} tokens", rows.count, covered);
    return input(rows, kActivation, rows.count, width);
  }

  const Processor processor_;
  const Kernels& kernels_ = processor_.kernels;
  ThreadPool& pool_ = processor_.pool;
  HostSteps& steps_;
  Profile& profile_;
  Lookahead& lookahead_;
  std::vector<HostSampler> samplers_ = std::vector<HostSampler>(pool_.threads());
  HostSampler shared_sampler_;  // for a lone output
  Scratch layer_inputs_;
  GemmRunner gemm_runner_{processor_};
  LoraRunner lora_runner_{processor_, gemm_runner_};
  TileRunner tile_runner_{processor_};
  Attention attention_{processor_, tile_runner_};
  LatentAttention latent_attention_{processor_, tile_runner_};
  IndexedAttention indexed_attention_{processor_};
  Ngrams ngrams_{processor_};
  Scratch activated_;  // of blend_streams
  Scratch gates_;
  DeltaRule delta_rule_{processor_};
  MoeRunner moe_runner_{processor_, gemm_runner_};
  std::unique_ptr<VisionOperations> vision_ = make_vision_operations(processor_, steps_, profile_);
};

}  // namespace

std::unique_ptr<Operations> make_operations(Processor processor, HostSteps& steps, Profile& profile,
                                            Lookahead& lookahead) {
  return std::make_unique<CpuOperations>(processor, steps, profile, lookahead);
}

int64_t workspace_bytes(const CacheShape& shape, int step_rows, int threads) {
  return GemmRunner::scratch_bytes(step_rows, kWideInput) + Attention::scratch_bytes(shape, step_rows, threads) +
         LatentAttention::scratch_bytes(shape, step_rows, threads) + DeltaRule::scratch_bytes(shape, step_rows) +
         IndexedAttention::scratch_bytes(shape, step_rows, threads) + Ngrams::scratch_bytes(shape, step_rows);
}

}  // namespace lockstep::cpu
