#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/factory/factory.h"

namespace lockstep {

// What a faulty kernel can see when it spoils its output.
struct Launch {
  const Step& step;
  const BackendOptions& options;
  int width;
  int number;  // of this operation's launches so far
};

struct Fault {
  std::string operation;
  std::function<void(std::vector<float>& output, const Launch&)> spoil_output;
  std::function<void(Step&, int program_id)> spoil_step;
  bool drops_copies = false;
  bool drops_shared_keys = false;  // a window moves on before its last reader
  bool hides_errors = false;
  // These make the back end compute something slightly different from what it was asked for.
  std::function<void(MatrixSource&)> misread_matrix;
  std::function<void(GroupShape&)> misread_groups;
  std::function<void(ExpertsSource&)> misread_experts;
  std::function<void(CacheShape&)> misread_cache;
  std::function<void(AttentionWeights&)> misread_attention;
  std::function<void(LatentWeights&)> misread_latent;
  std::function<void(MixingWeights&)> misread_mixing;
  std::function<void(StepResult&)> spoil_result;
  std::string drops_refills_of;  // "matrix", "experts", "groups" or "vector"
  std::function<void(MatrixSource&)> misread_refill;
  std::function<void(std::vector<LowRankUpdate>&)> misread_updates;
  std::optional<Support> support;  // for every question
};

// The reference back end with one planted fault.
class FaultyBackend : public Backend, private Operations {
 public:
  FaultyBackend(const BackendOptions& options, Fault fault)
      : options_(options), fault_(std::move(fault)), inner_(make_backend(options)) {}

  BackendInfo info() const override { return inner_->info(); }
  Support supports(const Needs& needs) const override { return fault_.support.value_or(inner_->supports(needs)); }
  int64_t free_bytes() const override { return inner_->free_bytes(); }
  int64_t matrix_bytes(const MatrixSource& source) const override { return inner_->matrix_bytes(source); }
  int64_t experts_bytes(const ExpertsSource& source) const override { return inner_->experts_bytes(source); }
  int64_t grouped_bytes(const GroupShape& shape) const override { return inner_->grouped_bytes(shape); }
  int64_t adapters_bytes(const AdapterShape& shape) const override { return inner_->adapters_bytes(shape); }
  int64_t rows_bytes(RowsKind kind, int capacity, int width) const override {
    return inner_->rows_bytes(kind, capacity, width);
  }
  int64_t page_bytes(const CacheShape& shape) const override { return inner_->page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return inner_->slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& shape, int rows) const override {
    return inner_->workspace_bytes(shape, rows);
  }
  int64_t experts_workspace_bytes(const ExpertsSource& /*source*/, int /*rows*/) const override { return 0; }
  int64_t adapters_workspace_bytes(const AdapterShape& /*shape*/, int /*rows*/) const override { return 0; }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    return inner_->make_matrix(misread(source, fault_.misread_matrix));
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    return inner_->make_experts(misread(source, fault_.misread_experts));
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    return inner_->make_grouped(misread(shape, fault_.misread_groups), values);
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override { return inner_->make_vector(values); }
  std::unique_ptr<Adapters> make_adapters(const AdapterShape& shape) override { return inner_->make_adapters(shape); }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    return inner_->make_rows(kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    return std::make_unique<FaultyCache>(inner_->make_cache(misread(shape, fault_.misread_cache), capacity),
                                         fault_.drops_copies);
  }

  void refill(Matrix& matrix, const MatrixSource& source) override {
    refill_unless_dropped("matrix", matrix, misread(source, fault_.misread_refill));
  }
  void refill(Experts& experts, const ExpertsSource& source) override {
    refill_unless_dropped("experts", experts, source);
  }
  void refill(GroupedMatrix& matrix, std::span<const float> values) override {
    refill_unless_dropped("groups", matrix, values);
  }
  void refill(Vector& vector, std::span<const float> values) override {
    refill_unless_dropped("vector", vector, values);
  }
  void refill(Adapters& adapters, int slot, std::span<const LowRankUpdate> updates) override {
    inner_->refill(adapters, slot, misread(std::vector(updates.begin(), updates.end()), fault_.misread_updates));
  }

  void launch(const Step& step, int program_id, const StepProgram& program) override {
    step_ = step;
    if (fault_.spoil_step) fault_.spoil_step(step_, program_id);
    inner_->launch(step_, program_id, [&](Operations& ops) {
      ops_ = &ops;
      program(*this);
    });
  }
  StepResult collect() override { return misread(inner_->collect(), fault_.spoil_result); }

  VisionOperations* vision() override { return ops_->vision(); }
  void embed(const Matrix& table, Rows& residual) override {
    run("embed", residual, [&] { ops_->embed(table, residual); });
  }
  void place_embeddings(Rows& residual) override {
    run("place_embeddings", residual, [&] { ops_->place_embeddings(residual); });
  }
  void keep_hidden(const Rows& residual, const Norm& norm) override { ops_->keep_hidden(residual, norm); }
  void normalize(const Rows& residual, const Norm& norm, Rows& out) override {
    run("normalize", out, [&] { ops_->normalize(residual, norm, out); });
  }
  void project(const Rows& in, const Matrix& matrix, Rows& out) override {
    run("project", out, [&] { ops_->project(in, matrix, out); });
  }
  void project_gated(const Rows& in, const Matrix& matrix, Rows& out) override {
    run("project_gated", out, [&] { ops_->project_gated(in, matrix, out); });
  }
  void project_add_normalize(const Rows& in, const Matrix& matrix, Rows& residual, const Norm& norm,
                             Rows& out) override {
    run("project_add_normalize", out, [&] { ops_->project_add_normalize(in, matrix, residual, norm, out); });
  }
  void experts_add_normalize(const Rows& in, const Experts& experts, Rows& residual, const Norm& norm,
                             Rows& out) override {
    run("experts", residual, [&] { ops_->experts_add_normalize(in, experts, residual, norm, out); });
  }
  void attend(const Rows& in, const AttentionWeights& weights, Cache& cache, Rows& out) override {
    run("attend", out, [&] {
      ops_->attend(in, misread(weights, fault_.misread_attention), *static_cast<FaultyCache&>(cache).inner, out);
    });
  }
  void attend_shared(const Rows& queries, const Rows& in, const AttentionWeights& weights, bool is_last, Cache& cache,
                     Rows& out) override {
    Cache& inner = *static_cast<FaultyCache&>(cache).inner;
    run("attend_shared", out,
        [&] { ops_->attend_shared(queries, in, weights, is_last || fault_.drops_shared_keys, inner, out); });
  }
  void gate_embeddings(const Rows& context, const Norm& norm, const Rows& embedded, float factor, int part,
                       Rows& gate) override {
    run("gate_embeddings", gate, [&] { ops_->gate_embeddings(context, norm, embedded, factor, part, gate); });
  }
  void delta_rule(const Rows& in, const DeltaWeights& weights, Cache& cache, Rows& out) override {
    run("delta_rule", out, [&] { ops_->delta_rule(in, weights, *static_cast<FaultyCache&>(cache).inner, out); });
  }
  void join_draft_input(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                        const Norm& hidden_norm, Rows& out) override {
    run("join_draft_input", out,
        [&] { ops_->join_draft_input(embedded, embedding_norm, source, source_norm, hidden_norm, out); });
  }
  void hold_rows(const Rows& normalized, Rows& held) override { ops_->hold_rows(normalized, held); }
  void select_outputs(const Rows& normalized, const Rows* held, int first, int count, Rows& out) override {
    run("select_outputs", out, [&] { ops_->select_outputs(normalized, held, first, count, out); });
  }
  void project_groups(const Rows& in, const GroupedMatrix& matrix, Rows& out) override {
    run("project_groups", out, [&] { ops_->project_groups(in, matrix, out); });
  }
  void channel_delta_rule(const Rows& projected, const Rows& gates, const DeltaWeights& weights, Cache& cache,
                          Rows& out) override {
    run("channel_delta_rule", out,
        [&] { ops_->channel_delta_rule(projected, gates, weights, *static_cast<FaultyCache&>(cache).inner, out); });
  }
  void attend_latent(const Rows& queries, const Rows& absorbed, const Rows& keys, const LatentWeights& weights,
                     Cache& cache, Rows& out) override {
    run("attend_latent", out, [&] {
      ops_->attend_latent(queries, absorbed, keys, misread(weights, fault_.misread_latent),
                          *static_cast<FaultyCache&>(cache).inner, out);
    });
  }
  void mix_experts(const Rows& in, const Rows& routed_by, const Experts& experts, Rows& branch) override {
    run("mix_experts", branch, [&] { ops_->mix_experts(in, routed_by, experts, branch); });
  }
  void project_floats(const Rows& in, const Vector& matrix, Rows& out) override {
    run("project_floats", out, [&] { ops_->project_floats(in, matrix, out); });
  }
  void scale(Rows& rows, float factor) override {
    run("scale", rows, [&] { ops_->scale(rows, factor); });
  }
  void soft_cap(Rows& rows, float cap) override {
    run("soft_cap", rows, [&] { ops_->soft_cap(rows, cap); });
  }
  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm) override {
    run("merge_branches", branch, [&] { ops_->merge_branches(branch, norm, other, other_norm); });
  }
  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                  Rows& normalized) override {
    run("add_branch", residual, [&] { ops_->add_branch(branch, branch_norm, residual, factor, norm, normalized); });
  }
  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual, const Norm& norm,
                      Rows& normalized) override {
    const MixingWeights seen = misread(weights != nullptr ? *weights : MixingWeights{}, fault_.misread_mixing);
    run("gather_streams", residual, [&] {
      ops_->gather_streams(streams, weights != nullptr ? &seen : nullptr, mixing, residual, norm, normalized);
    });
  }
  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams) override {
    run("scatter_streams", streams, [&] { ops_->scatter_streams(branch, mixing, streams); });
  }
  void attend_indexed(const Rows& in, const IndexedWeights& weights, Cache& cache, Rows& out) override {
    run("attend_indexed", out,
        [&] { ops_->attend_indexed(in, weights, *static_cast<FaultyCache&>(cache).inner, out); });
  }
  void start_streams(const StreamParts& parts, const Rows* common, Rows& streams, const Norm& norm,
                     Rows& normed) override {
    run("start_streams", normed, [&] { ops_->start_streams(parts, common, streams, norm, normed); });
  }
  void add_to_streams(const Rows& branch, const Rows& low, Rows& streams, const Norm& norm, Rows& normed) override {
    run("add_to_streams", streams, [&] { ops_->add_to_streams(branch, low, streams, norm, normed); });
  }
  void blend_streams(const Rows& normed, const Rows& low, const GroupedMatrix& up, Rows* blended,
                     Rows& input) override {
    run("blend_streams", input, [&] { ops_->blend_streams(normed, low, up, blended, input); });
  }
  void join_draft_stream(const Rows& embedded, const Norm& embedding_norm, const Rows& source, const Norm& source_norm,
                         int stream, Rows& left, Rows& right) override {
    run("join_draft_stream", right,
        [&] { ops_->join_draft_stream(embedded, embedding_norm, source, source_norm, stream, left, right); });
  }
  void look_up_ngrams(const NgramWeights& weights, Cache& cache, Rows& out) override {
    run("look_up_ngrams", out, [&] { ops_->look_up_ngrams(weights, *static_cast<FaultyCache&>(cache).inner, out); });
  }
  void add_ngrams(const Rows& in, const NgramWeights& weights, Cache& cache, Rows& streams, const Norm& norm,
                  Rows& normed) override {
    run("add_ngrams", normed,
        [&] { ops_->add_ngrams(in, weights, *static_cast<FaultyCache&>(cache).inner, streams, norm, normed); });
  }
  void count_tokens(Rows& counts) override { ops_->count_tokens(counts); }
  void sample(const Rows& logits, const Rows* counts, int first) override { ops_->sample(logits, counts, first); }

  void write_rows(std::span<const float> values, Rows& rows) override { inner_->write_rows(values, rows); }
  std::vector<float> read_rows(const Rows& rows) override { return inner_->read_rows(rows); }
  double measure_read_ceiling() override { return inner_->measure_read_ceiling(); }

 private:
  struct FaultyCache final : Cache {
    FaultyCache(std::unique_ptr<Cache> inner, bool drops_copies)
        : inner(std::move(inner)), drops_copies(drops_copies) {}
    void copy_page(int from, int to) override { inner->copy_page(from, drops_copies ? from : to); }
    void copy_slot(int from, int to) override { inner->copy_slot(from, drops_copies ? from : to); }

    std::unique_ptr<Cache> inner;
    bool drops_copies;
  };

  template <class T>
  static T misread(T value, const std::function<void(T&)>& change) {
    if (change) change(value);
    return value;
  }

  template <class Held, class Source>
  void refill_unless_dropped(const std::string& kind, Held& held, const Source& source) {
    if (kind != fault_.drops_refills_of) inner_->refill(held, source);
  }

  void run(const std::string& operation, Rows& out, const std::function<void()>& kernel) {
    try {
      kernel();
    } catch (const Error&) {
      if (!fault_.hides_errors) throw;
    }
    if (operation != fault_.operation) return;
    std::vector<float> values = inner_->read_rows(out);
    fault_.spoil_output(values, {step_, options_, out.width, launches_++});
    inner_->write_rows(values, out);
  }

  BackendOptions options_;
  Fault fault_;
  std::unique_ptr<Backend> inner_;
  Operations* ops_ = nullptr;
  Step step_;
  int launches_ = 0;
};

}  // namespace lockstep
