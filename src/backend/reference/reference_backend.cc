#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <utility>

#include "backend/reference/layers.h"
#include "backend/sampling/host_sampler.h"
#include "base/host_memory.h"
#include "base/parallel.h"

namespace lockstep {
namespace reference {
namespace {

struct HostMatrix final : Matrix {
  MatrixSource source;
};

struct HostGroups final : GroupedMatrix {
  GroupShape shape;
  std::vector<float> values;
};

struct HostExperts final : Experts {
  ExpertsSource source;
};

struct HostRows final : Rows {
  HostRows(RowsKind kind, int capacity, int width) : Rows(kind, capacity, width), table(0, width) {}
  Table table;
};

const MatrixSource& source_of(const Matrix& matrix) { return static_cast<const HostMatrix&>(matrix).source; }
const Table& table_of(const Rows& rows) { return static_cast<const HostRows&>(rows).table; }
Table& table_of(Rows& rows) { return static_cast<HostRows&>(rows).table; }

void store(Table table, Rows& rows) {
  if (table.width() != rows.width || table.rows() > rows.capacity) {
    fail("{} rows of {} values do not fit {} rows of {}", table.rows(), table.width(), rows.capacity, rows.width);
  }
  rows.count = table.rows();
  table_of(rows) = std::move(table);
}

void copy_row(const Table& from, int row, Floats to) {
  if (row < 0 || row >= from.rows()) fail("a step names row {} of {}", row, from.rows());
  std::copy_n(from.row(row).begin(), to.size(), to.begin());
}

Table normalized_rows(Table rows, const Norm& norm) {
  for (int i = 0; i < rows.rows(); ++i) rms_normalize(rows.row(i), norm);
  return rows;
}

void add_rows(Table& sum, const Table& update) {
  if (update.rows() != sum.rows() || update.width() != sum.width()) {
    fail("cannot add {} rows of {} to {} rows of {}", update.rows(), update.width(), sum.rows(), sum.width());
  }
  add_scaled(sum.all(), 1, update.all());
}

Table multiply_groups(const Table& in, const GroupShape& shape, ConstFloats values) {
  const int needed = shape.first_input + (shape.groups - 1) * shape.input_stride + shape.inputs;
  if (needed > in.width()) fail("a grouped product reads {} values of rows of {}", needed, in.width());
  Table out(in.rows(), shape.groups * shape.outputs);
  for (int token = 0; token < in.rows(); ++token) {
    for (int i = 0; i < out.width(); ++i) {
      const int first = shape.first_input + i / shape.outputs * shape.input_stride;
      out.row(token)[i] = dot(run(values, i, shape.inputs), in.row(token).subspan(first, shape.inputs));
    }
  }
  return out;
}

void check_sequences(const Step& step) {
  int next_row = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.first_row != next_row || sequence.rows < 1 || sequence.position < 0 || sequence.kept < 0 ||
        sequence.tentative < 0 || sequence.tentative > std::min(sequence.rows - 1, kMaxTentative)) {
      fail("the sequence at row {} of a step is malformed", next_row);
    }
    next_row += sequence.rows;
  }
  if (!step.sequences.empty() && next_row != std::ssize(step.tokens)) {
    fail("a step's sequences cover {} of its {} tokens", next_row, step.tokens.size());
  }
}

class ReferenceBackend final : public Backend {
 public:
  explicit ReferenceBackend(int threads) : threads_(threads) {}

  BackendInfo info() const override {
    return {.name = "reference", .hardware = "plain C++", .numerics = "reference-1", .preferred_step_rows = 256};
  }

  int64_t free_bytes() const override { return available_host_bytes(); }
  int64_t matrix_bytes(const MatrixSource& source) const override {
    int64_t bytes = 0;
    for (const MatrixView& part : source.parts) bytes += stored_bytes(part);
    return bytes;
  }
  int64_t experts_bytes(const ExpertsSource& source) const override {
    MatrixSource all{{source.router}};
    for (const ExpertSource& one : source.routed) all.parts.insert(all.parts.end(), {one.gate, one.up, one.down});
    if (source.shape.shared_width > 0) {
      all.parts.insert(all.parts.end(), {source.shared.gate, source.shared.up, source.shared.down});
      if (source.shape.shared_gated) all.parts.push_back(source.shared_router);
    }
    return matrix_bytes(all);
  }
  int64_t grouped_bytes(const GroupShape& shape) const override {
    return int64_t{sizeof(float)} * shape.groups * shape.outputs * shape.inputs;
  }
  // An operation builds its result beside the rows that it replaces.
  int64_t rows_bytes(RowsKind /*kind*/, int capacity, int width) const override {
    return 2 * int64_t{sizeof(float)} * capacity * width;
  }
  int64_t page_bytes(const CacheShape& shape) const override { return HostCache::page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return HostCache::slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& /*shape*/, int /*step_rows*/) const override { return 0; }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    auto matrix = std::make_unique<HostMatrix>();
    matrix->source = source;
    return matrix;
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    auto experts = std::make_unique<HostExperts>();
    experts->source = source;
    return experts;
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    if (std::ssize(values) * int64_t{sizeof(float)} != grouped_bytes(shape)) {
      fail("{} weights cannot fill {} groups of {} by {}", values.size(), shape.groups, shape.outputs, shape.inputs);
    }
    auto groups = std::make_unique<HostGroups>();
    groups->shape = shape;
    groups->values.assign(values.begin(), values.end());
    return groups;
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override {
    auto vector = std::make_unique<HostVector>();
    vector->values.assign(values.begin(), values.end());
    return vector;
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    return std::make_unique<HostRows>(kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    return std::make_unique<HostCache>(shape, capacity);
  }

  void launch(const Step& step, int /*program_id*/, const std::function<void()>& program) override {
    if (finished_.size() == 2) fail("a third step was launched before the first was collected");
    check_sequences(step);
    step_ = step;
    for (TokenId& token : step_.tokens) {
      if (token >= 0) continue;
      const int output = drawn_token(token);
      if (output >= std::ssize(last_samples_)) fail("the previous step had no output {}", output);
      token = last_samples_[output].drawn.token;
    }
    result_ = {std::vector<Sample>(step.outputs.size()), {}};
    program();
    last_samples_ = result_.samples;
    finished_.push_back(std::move(result_));
  }

  StepResult collect() override {
    if (finished_.empty()) fail("there is no step to collect");
    StepResult result = std::move(finished_.front());
    finished_.pop_front();
    return result;
  }

  void embed(const Matrix& table, Rows& stream) override {
    const MatrixView& embeddings = source_of(table).parts.at(0);
    Table result(static_cast<int>(step_.tokens.size()), embeddings.cols);
    for (int i = 0; i < result.rows(); ++i) {
      const TokenId token = step_.tokens[i];
      if (token >= embeddings.rows) fail("token {} is outside a vocabulary of {}", token, embeddings.rows);
      dequantize_row(embeddings, token, result.row(i));
    }
    store(std::move(result), stream);
  }

  void normalize(const Rows& stream, const Norm& norm, Rows& normalized) override {
    store(normalized_rows(table_of(stream), norm), normalized);
  }

  void project(const Rows& in, const Matrix& matrix, Rows& out) override { store(product(in, matrix), out); }

  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    const Table both = product(in, matrix);
    Table result(both.rows(), both.width() / 2);
    for (int i = 0; i < result.rows(); ++i) {
      for (int j = 0; j < result.width(); ++j) {
        result.row(i)[j] = gated(both.row(i)[j], both.row(i)[result.width() + j], source_of(matrix).gating);
      }
    }
    store(std::move(result), out);
  }

  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& stream, const Norm& norm,
                             Rows& normalized) override {
    add_normalize(product(in, matrix), stream, norm, normalized);
  }

  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& stream, const Norm& norm,
                             Rows& normalized) override {
    const ExpertsSource& source = static_cast<const HostExperts&>(experts).source;
    add_normalize(reference::mix_experts(table_of(in), table_of(in), source, threads_), stream, norm, normalized);
  }

  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override {
    if (routed_by.count != in.count) fail("{} rows cannot route {}", routed_by.count, in.count);
    const ExpertsSource& source = static_cast<const HostExperts&>(experts).source;
    store(reference::mix_experts(table_of(in), table_of(routed_by), source, threads_), branch);
  }

  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override {
    const auto& groups = static_cast<const HostGroups&>(matrix);
    store(multiply_groups(table_of(in), groups.shape, groups.values), out);
  }

  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override {
    const ConstFloats values = values_of(&matrix);
    if (std::ssize(values) != int64_t{out.width} * in.width) {
      fail("{} weights cannot take {} values to {}", values.size(), in.width, out.width);
    }
    store(multiply_groups(table_of(in), {1, out.width, in.width}, values), out);
  }

  void scale(Rows& rows, float factor) override {
    for (float& value : table_of(rows).all()) value *= factor;
  }

  void soft_cap(Rows& rows, float cap) override {
    for (float& value : table_of(rows).all()) value = cap * static_cast<float>(std::tanh(double{value} / cap));
  }

  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    Table sum = normalized_rows(table_of(branch), norm);
    add_rows(sum, normalized_rows(table_of(other), other_norm));
    store(std::move(sum), branch);
  }

  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& stream, float factor, const Norm& norm,
                  Rows& normalized) override {
    add_rows(table_of(stream), normalized_rows(table_of(branch), branch_norm));
    scale(stream, factor);
    normalize(stream, norm, normalized);
  }

  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& stream, const Norm& norm,
                      Rows& normalized) override {
    if (weights != nullptr) store(mixing_from(table_of(mixing), table_of(streams), *weights), mixing);
    store(reference::gather_streams(table_of(streams), weights != nullptr ? &table_of(mixing) : nullptr), stream);
    normalize(stream, norm, normalized);
  }

  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    const Table* table = mixing != nullptr ? &table_of(*mixing) : nullptr;
    store(reference::scatter_streams(table_of(branch), table, table_of(streams)), streams);
  }

  void attend(const Rows& projected, const AttentionWeights& weights, Cache& cache, Rows& out) override {
    store(reference::attend(token_rows(projected), weights, step_, static_cast<HostCache&>(cache), threads_), out);
  }

  void delta_rule(const Rows& projected, const DeltaWeights& weights, Cache& cache, Rows& out) override {
    store(
        reference::delta_rule(token_rows(projected), nullptr, weights, step_, static_cast<HostCache&>(cache), threads_),
        out);
  }

  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override {
    store(reference::delta_rule(token_rows(projected), &token_rows(gates), weights, step_,
                                static_cast<HostCache&>(cache), threads_),
          out);
  }

  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override {
    store(reference::attend_latent(token_rows(queries), token_rows(absorbed), token_rows(keys), weights, step_,
                                   static_cast<HostCache&>(cache), threads_),
          out);
  }

  void join_draft_input(const Rows& embedded_stream, const Norm& embedding_norm, const Rows& source_stream,
                        const Norm& source_norm, const Norm& hidden_norm, Rows& out) override {
    if (step_.source_rows.size() != step_.tokens.size()) fail("a draft step needs one source row for each token");
    const Table& embedded = token_rows(embedded_stream);
    Table result(embedded.rows(), embedded_stream.width + source_stream.width);
    for (int i = 0; i < result.rows(); ++i) {
      const Floats embedding = result.row(i).first(embedded_stream.width);
      const Floats hidden = result.row(i).last(source_stream.width);
      copy_row(embedded, i, embedding);
      rms_normalize(embedding, embedding_norm);
      copy_row(table_of(source_stream), step_.source_rows[i], hidden);
      rms_normalize(hidden, source_norm);
      rms_normalize(hidden, hidden_norm);
    }
    store(std::move(result), out);
  }

  void select_outputs(const Rows& normalized, int first, int count, Rows& selected) override {
    Table result(count, normalized.width);
    for (int i = 0; i < count; ++i) copy_row(table_of(normalized), step_.outputs.at(first + i).row, result.row(i));
    store(std::move(result), selected);
  }

  void sample(const Rows& logits, int first) override {
    const Table& table = table_of(logits);
    for (int i = 0; i < table.rows(); ++i) {
      const StepOutput& output = step_.outputs.at(first + i);
      check_output(output, step_, table.width());
      result_.samples[first + i] = sampler_.sample(output, step_, table.row(i));
    }
    if (!step_.keep_logits) return;
    result_.logits.resize(step_.outputs.size() * table.width());
    std::copy(table.all().begin(), table.all().end(), result_.logits.begin() + int64_t{first} * table.width());
  }

  void write_rows(std::span<const float> values, Rows& rows) override {
    Table table(static_cast<int>(values.size() / rows.width), rows.width);
    std::copy_n(values.begin(), table.all().size(), table.all().begin());
    store(std::move(table), rows);
  }
  std::vector<float> read_rows(const Rows& rows) override {
    const ConstFloats values = table_of(rows).all();
    return {values.begin(), values.end()};
  }
  double measure_read_ceiling() override {
    const Table memory(256, 1 << 19);
    const auto start = std::chrono::steady_clock::now();
    const auto read_row = [&](int64_t index) {
      const ConstFloats row = memory.row(static_cast<int>(index));
      dot(row, row);
    };
    parallel_for(memory.rows(), read_row, threads_);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return static_cast<double>(memory.all().size_bytes()) / elapsed.count();
  }

 private:
  const Table& token_rows(const Rows& rows) const {
    if (rows.count != std::ssize(step_.tokens)) fail("{} rows cannot serve {} tokens", rows.count, step_.tokens.size());
    return table_of(rows);
  }

  Table product(const Rows& in, const Matrix& matrix) const {
    const MatrixSource& source = source_of(matrix);
    Table result = multiply(table_of(in), source.parts, threads_);
    if (source.bias.empty()) return result;
    for (int i = 0; i < result.rows(); ++i) add_scaled(result.row(i), 1, source.bias);
    return result;
  }

  void add_normalize(const Table& update, Rows& stream, const Norm& norm, Rows& normalized) {
    add_rows(table_of(stream), update);
    normalize(stream, norm, normalized);
  }

  int threads_;
  Step step_;  // the running one, with drawn tokens filled in
  StepResult result_;
  std::vector<Sample> last_samples_;
  std::deque<StepResult> finished_;
  HostSampler sampler_;
};

}  // namespace
}  // namespace reference

std::unique_ptr<Backend> make_reference_backend(int threads) {
  return std::make_unique<reference::ReferenceBackend>(threads);
}

}  // namespace lockstep
