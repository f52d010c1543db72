#include "backend/reference/operations.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/common/adapters.h"
#include "backend/common/validation.h"
#include "backend/reference/gated_streams.h"
#include "backend/reference/layers.h"
#include "backend/reference/lora.h"
#include "backend/reference/vision.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep::reference {
namespace {

using enum RowsKind;

const MatrixSource& source_of(const Matrix& matrix) { return static_cast<const HostMatrix&>(matrix).source; }

const Table& table_of(const Rows& rows, RowsKind kind) {
  require_kind(rows, kind);
  return static_cast<const HostRows&>(rows).table;
}

// For rows that outlive a step. New ones are zero.
Table& grown(Rows& rows, int count) {
  Table& table = static_cast<HostRows&>(rows).table;
  rows.count = count;
  table.values.resize(static_cast<size_t>(count) * table.width);
  return table;
}

Table normalized_rows(Table rows, const Norm& norm) {
  for (int i = 0; i < rows.rows(); ++i) rms_normalize(rows.row(i), norm);
  return rows;
}

Table scaled(Table rows, float factor) {
  for (float& value : rows.values) value *= factor;
  return rows;
}

Table added(Table sum, const Table& update) {
  if (update.rows() != sum.rows() || update.width != sum.width) {
    fail("cannot add {} rows of {} to {} rows of {}", update.rows(), update.width, sum.rows(), sum.width);
  }
  add_scaled(sum.values, 1, update.values);
  return sum;
}

// How a sublayer ends. It writes both rows or neither.
void store_and_normalize(Table sum, Rows& residual, const Norm& norm, Rows& normalized) {
  require_room(residual, kFloat, sum.rows(), sum.width);
  store(normalized_rows(sum, norm), normalized, kNormalized);
  store(std::move(sum), residual, kFloat);
}

// It too writes both rows or neither.
void store_streams(Table all, Rows& streams, const Norm& norm, Rows& normed) {
  require_room(streams, kFloat, all.rows(), all.width);
  store(normed_streams(all, norm), normed, kActivation);
  store(std::move(all), streams, kFloat);
}

class ReferenceOperations final : public Operations {
 public:
  ReferenceOperations(HostSteps& steps, int threads) : steps_(steps), threads_(threads) {}

  VisionOperations* vision() override { return vision_.get(); }

  void embed(const Matrix& table, Rows& residual) override {
    const MatrixView& embeddings = source_of(table).parts.at(0);
    Table result(static_cast<int>(steps_.tokens().size()), embeddings.cols);
    for (int i = 0; i < result.rows(); ++i) {
      const TokenId token = steps_.tokens()[i];
      if (token >= embeddings.rows) fail("token {} is outside a vocabulary of {}", token, embeddings.rows);
      dequantize_row(embeddings, token, result.row(i));
    }
    store(std::move(result), residual, kFloat);
  }

  void place_embeddings(Rows& residual) override {
    validate_embeddings(step(), residual);
    for (int i = 0; i < std::ssize(step().embedded_rows); ++i) {
      std::ranges::copy(run(ConstFloats(step().embeddings), i * step().embedding_parts, residual.width),
                        static_cast<HostRows&>(residual).table.row(step().embedded_rows[i]).begin());
    }
  }

  void join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                        const Norm& hidden_norm, Rows& out) override {
    if (std::ssize(step().source_rows) != embedded.count) fail("a draft step needs one source row for each token");
    const Table left = normalized_rows(table_of(embedded, kFloat), embedding_norm);
    const Table right =
        normalized_rows(normalized_rows(table_of(source, kFloat).gather(step().source_rows), source_norm), hidden_norm);
    store(left.beside(right), out, kActivation);
  }

  void gate_embeddings(const Rows& context, const Norm& norm, const Rows& embedded, float factor, int part,
                       Rows& gate) override {
    validate_parts(context, embedded, part, gate);
    Table inputs(gate.count, gate.width);
    for (int i = 0; i < gate.count; ++i) {
      std::ranges::copy(run(table_of(context, kActivation).row(i), part, gate.width), inputs.row(i).begin());
      rms_normalize(inputs.row(i), norm);
      add_scaled(inputs.row(i), factor, run(table_of(embedded, kFloat).row(i), part, gate.width));
    }
    store(gated(table_of(gate, kActivation).beside(inputs), {Activation::kGelu}), gate, kActivation);
  }

  void project(const Rows& in, const Matrix& matrix, Rows& out) override {
    refuse_kind(out, kNormalized);
    store(gemm(in, matrix), out, out.kind);
  }

  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    store(gated(gemm(in, matrix), source_of(matrix).gating), out, kActivation);
  }

  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                             Rows& normalized) override {
    require_distinct(in, normalized);
    store_and_normalize(added(table_of(residual, kFloat), gemm(in, matrix)), residual, norm, normalized);
  }

  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override {
    const auto& groups = static_cast<const HostGroups&>(matrix);
    store(multiply_groups(table_of(in, kActivation), groups.shape, groups.values), out, kActivation);
  }

  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override {
    const GroupShape shape{1, out.width, in.width};
    validate_weights(shape, values_of(&matrix));
    store(multiply_groups(table_of(in, kFloat), shape, values_of(&matrix)), out, kFloat);
  }

  void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) override {
    attend_shared(projected, projected, weights, true, cache, out);
  }

  void attend_shared(const Rows& queries, const Rows& projected, const AttentionWeights& weights, bool is_last,
                     Cache& cache, Rows& out) override {
    store(reference::attend(token_rows(queries), token_rows(projected), weights, is_last, step(), cache_for(cache, out),
                            threads_),
          out, kActivation);
  }

  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override {
    store(reference::attend_latent(token_rows(queries), token_rows(absorbed), token_rows(keys), weights, step(),
                                   cache_for(cache, out), threads_),
          out, kActivation);
  }

  void attend_indexed(const Rows& projected, const IndexedWeights& weights, Cache& cache, Rows& out) override {
    store(reference::attend_indexed(token_rows(projected), weights, step(), cache_for(cache, out), threads_), out,
          kActivation);
  }

  void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) override {
    store(reference::delta_rule(token_rows(projected), nullptr, weights, step(), cache_for(cache, out), threads_), out,
          kActivation);
  }

  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override {
    store(reference::delta_rule(token_rows(projected), &token_rows(gates), weights, step(), cache_for(cache, out),
                                threads_),
          out, kActivation);
  }

  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override {
    store(moe(in, routed_by, experts), branch, kFloat);
  }

  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                             Rows& normalized) override {
    require_distinct(in, normalized);
    store_and_normalize(added(table_of(residual, kFloat), moe(in, in, experts)), residual, norm, normalized);
  }

  void normalize(const Rows& residual, const Norm& norm, Rows& normalized) override {
    store(normalized_rows(table_of(residual, kFloat), norm), normalized, kNormalized);
  }

  void scale(Rows& residual, float factor) override {
    store(scaled(table_of(residual, kFloat), factor), residual, kFloat);
  }

  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    store(added(normalized_rows(table_of(branch, kFloat), norm), normalized_rows(table_of(other, kFloat), other_norm)),
          branch, kFloat);
  }

  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                  Rows& normalized) override {
    Table sum = added(table_of(residual, kFloat), normalized_rows(table_of(branch, kFloat), branch_norm));
    store_and_normalize(scaled(std::move(sum), factor), residual, norm, normalized);
  }

  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual, const Norm& norm,
                      Rows& normalized) override {
    const Table& all = table_of(streams, kFloat);
    if (weights == nullptr) return store_and_normalize(read_streams(all, nullptr), residual, norm, normalized);
    Table mixings = mixing_from(table_of(mixing, kFloat), all, *weights);
    store_and_normalize(read_streams(all, &mixings), residual, norm, normalized);
    store(std::move(mixings), mixing, kFloat);
  }

  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    const Table* mixings = mixing != nullptr ? &table_of(*mixing, kFloat) : nullptr;
    store(write_streams(table_of(branch, kFloat), mixings, table_of(streams, kFloat)), streams, kFloat);
  }

  void start_streams(const StreamParts& parts, const Rows* common, Rows& streams, const Norm& norm,
                     Rows& normed) override {
    const Table& first = table_of(*parts[0], kFloat);
    const Table addend = common != nullptr ? table_of(*common, kFloat) : Table(first.rows(), first.width);
    Table all = added(first, addend);
    for (const Rows* part : std::span(parts).subspan(1)) all = all.beside(added(table_of(*part, kFloat), addend));
    store_streams(std::move(all), streams, norm, normed);
  }

  void add_to_streams(const Rows& branch, const Rows& low, Rows& streams, const Norm& norm, Rows& normed) override {
    store_streams(with_branch(table_of(streams, kFloat), table_of(branch, kFloat), table_of(low, kActivation)), streams,
                  norm, normed);
  }

  void blend_streams(const Rows& normed, const Rows& low, const GroupedMatrix& up, Rows* blended,
                     Rows& input) override {
    const auto& matrix = static_cast<const HostGroups&>(up);
    validate_blend(normed, low, matrix.shape, blended, input);
    Table mean =
        reference::blended(table_of(normed, kActivation), table_of(low, kActivation), matrix.shape, matrix.values);
    if (blended != nullptr) store(mean, *blended, kFloat);
    store(std::move(mean), input, kNormalized);
  }

  void join_draft_stream(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                         int stream, Rows& left, Rows& right) override {
    validate_draft_stream(step(), embedded, source, stream, left, right);
    const Table first = normalized_rows(table_of(embedded, kFloat), embedding_norm);
    const Table second = normed_streams(table_of(source, kFloat).gather(step().source_rows), source_norm)
                             .columns(stream * embedded.width, embedded.width);
    if (&left == &right) return store(first.beside(second), left, kActivation);
    store(first, left, kActivation);
    store(second, right, kActivation);
  }

  void look_up_ngrams(const NgramWeights& weights, Cache& cache, Rows& out) override {
    store(ngram_embeddings(steps_.tokens(), weights, out.width, step(), cache_for(cache, out)), out, kActivation);
  }

  void add_ngrams(const Rows& projected, const NgramWeights& weights, Cache& cache, Rows& streams, const Norm& norm,
                  Rows& normed) override {
    store_streams(with_ngrams(table_of(streams, kFloat), token_rows(projected), token_rows(normed), weights, step(),
                              cache_for(cache, normed)),
                  streams, norm, normed);
  }

  void keep_hidden(const Rows& residual, const Norm& norm) override {
    const Table rows = table_of(residual, kFloat).gather(step().hidden_rows);
    steps_.result().hidden = norm.weight != nullptr ? normalized_rows(rows, norm).values : rows.values;
  }

  void hold_rows(const Rows& normalized, Rows& held) override {
    Table& table = grown(held, validate_holds(step(), normalized, held));
    for (const RowHold& hold : step().holds) {
      std::ranges::copy(table_of(normalized, kNormalized).row(hold.row), table.row(hold.place).begin());
    }
  }

  void select_outputs(const Rows& normalized, const Rows* held, int first, int count, Rows& selected) override {
    const std::span outputs = outputs_of(step(), first, count);
    validate_selection(outputs, normalized, held);
    Table result = Table::with_room(count, normalized.width);
    for (const StepOutput& output : outputs) {
      result.append(output.row >= 0 ? table_of(normalized, kNormalized).row(output.row)
                                    : table_of(*held, kNormalized).row(held_row(output.row)));
    }
    store(std::move(result), selected, kNormalized);
  }

  void soft_cap(Rows& logits, float cap) override {
    Table capped = table_of(logits, kFloat);
    for (float& value : capped.values) value = cap * static_cast<float>(std::tanh(double{value} / cap));
    store(std::move(capped), logits, kFloat);
  }

  void count_tokens(Rows& counts) override {
    Table& table = grown(counts, validate_count_updates(step(), counts));
    for (const CountUpdate& update : step().count_updates) {
      update_counts(update, steps_.counted_tokens(), table.row(update.place));
    }
  }

  void sample(const Rows& logits, const Rows* counts, int first) override {
    const Table& table = table_of(logits, kFloat);
    const std::span outputs = outputs_of(step(), first, table.rows());
    validate_counts(outputs, logits, counts);
    StepResult& result = steps_.result();
    for (int i = 0; i < table.rows(); ++i) {
      const int place = outputs[i].counts;
      const ConstFloats counted = place < 0 ? ConstFloats() : table_of(*counts, kFloat).row(place);
      result.samples[first + i] = sampler_.sample(outputs[i], step(), table.row(i), counted);
    }
    if (!step().keep_logits) return;
    result.logits.resize(step().outputs.size() * table.width);
    std::ranges::copy(table.values, result.logits.begin() + int64_t{first} * table.width);
  }

 private:
  const Step& step() const { return steps_.step(); }

  const Table& token_rows(const Rows& rows) const {
    const size_t tokens = step().tokens.size();
    if (static_cast<size_t>(rows.count) != tokens) fail("{} rows cannot serve {} tokens", rows.count, tokens);
    return table_of(rows, kActivation);
  }

  // A mixer writes the cache before its output, so the output's kind is checked first.
  static HostCache& cache_for(Cache& cache, const Rows& out) {
    require_kind(out, kActivation);
    return static_cast<HostCache&>(cache);
  }

  Table gemm(const Rows& in, const Matrix& matrix) const {
    refuse_kind(in, kFloat);
    const MatrixSource& source = source_of(matrix);
    Table result = multiply(table_of(in, in.kind), source.parts, threads_);
    for (int i = 0; i < result.rows() && !source.bias.empty(); ++i) add_scaled(result.row(i), 1, source.bias);
    if (const Adapters* adapters = adapters_to_apply(step(), matrix, in, result.width)) {
      static_cast<const HostAdapters*>(adapters)->apply(step(), table_of(in, in.kind), result);
    }
    return result;
  }

  Table moe(const Rows& in, const Rows& routed_by, const Experts& experts) const {
    if (routed_by.count != in.count) fail("{} rows cannot route {}", routed_by.count, in.count);
    const ExpertsSource& source = static_cast<const HostExperts&>(experts).source;
    const int active = source.shape.active;
    std::vector<int> chosen;
    Table sum =
        reference::mix_experts(table_of(in, kNormalized), table_of(routed_by, kNormalized), source, threads_, chosen);
    steps_.keep_routed_experts(in.count, active, [&](int row, int rank) { return chosen[row * active + rank]; });
    return sum;
  }

  HostSteps& steps_;
  int threads_;
  HostSampler sampler_;
  std::unique_ptr<VisionOperations> vision_ = make_vision_operations(steps_, threads_);
};

}  // namespace

void store(Table table, Rows& rows, RowsKind kind) {
  require_room(rows, kind, table.rows(), table.width);
  rows.count = table.rows();
  static_cast<HostRows&>(rows).table = std::move(table);
}

std::unique_ptr<Operations> make_operations(HostSteps& steps, int threads) {
  return std::make_unique<ReferenceOperations>(steps, threads);
}

}  // namespace lockstep::reference
