#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "backend/common/adapters.h"
#include "backend/common/host_row_transfer.h"
#include "backend/common/validation.h"
#include "backend/reference/cache.h"
#include "backend/reference/lora.h"
#include "backend/reference/operations.h"
#include "base/host_limits.h"
#include "base/parallel.h"

namespace lockstep {
namespace reference {
namespace {

std::vector<MatrixView*> views_of(MatrixSource& source) {
  std::vector<MatrixView*> views;
  for (MatrixView& part : source.parts) views.push_back(&part);
  return views;
}

std::vector<MatrixView*> views_of(ExpertsSource& source) {
  std::vector<MatrixView*> views{&source.router, &source.shared_router, &source.shared.gate, &source.shared.up,
                                 &source.shared.down};
  for (ExpertSource& one : source.routed) views.insert(views.end(), {&one.gate, &one.up, &one.down});
  return views;
}

int64_t order_bytes(const MatrixView& view) {
  return view.column_order == nullptr ? 0 : view.cols * int64_t{sizeof(int32_t)};
}

// Points `view` to the values of `held` if it keeps them, and otherwise to a copy of its own.
void take_over(MatrixView& view, const MatrixView& held, std::vector<uint8_t>& copy) {
  view.file_backed = false;
  if (std::exchange(view.residence, Residence::kHost) == Residence::kKept) {
    view.data = held.data;
    view.scales = held.scales;
    view.column_order = held.column_order;
    return;
  }
  std::vector<uint8_t> repacked;
  view = with_data(view, repacked);
  const auto [values, scales] = stored_spans(view);
  const auto* order = reinterpret_cast<const uint8_t*>(view.column_order);
  copy.assign(order, order + order_bytes(view));
  copy.insert(copy.end(), values.begin(), values.end());
  copy.insert(copy.end(), scales.begin(), scales.end());
  view.data = copy.data() + order_bytes(view);
  if (!scales.empty()) view.scales.data = view.data + values.size();
  if (order != nullptr) view.column_order = reinterpret_cast<const int32_t*>(copy.data());
}

class ReferenceBackend final : public Backend, public HostRowTransfer {
 public:
  explicit ReferenceBackend(int threads) : HostRowTransfer(this), threads_(threads) {}

  BackendInfo info() const override {
    return {.name = "reference", .hardware = "plain C++", .numerics = "reference-1", .preferred_step_rows = 256};
  }
  Support supports(const Needs& needs) const override { return support_by_sizes(*this, needs); }

  int64_t free_bytes() const override { return available_host_bytes(); }
  int64_t matrix_bytes(const MatrixSource& source) const override {
    int64_t bytes = 0;
    for (MatrixView part : source.parts) {
      part.stored_row_bytes = 0;  // it keeps blocks
      bytes += stored_bytes(part) + order_bytes(part);
    }
    return bytes;
  }
  int64_t experts_bytes(const ExpertsSource& source) const override { return matrix_bytes({matrices_of(source)}); }
  int64_t grouped_bytes(const GroupShape& shape) const override {
    return int64_t{sizeof(float)} * shape.groups * shape.outputs * shape.inputs;
  }
  int64_t adapters_bytes(const AdapterShape& shape) const override {
    return int64_t{sizeof(float)} * shape.slots * slot_values(shape);
  }
  // An operation builds its result beside the rows that it replaces.
  int64_t rows_bytes(RowsKind /*kind*/, int capacity, int width) const override {
    return 2 * int64_t{sizeof(float)} * capacity * width;
  }
  int64_t page_bytes(const CacheShape& shape) const override { return HostCache::page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return HostCache::slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& /*shape*/, int /*step_rows*/) const override { return 0; }
  int64_t experts_workspace_bytes(const ExpertsSource& /*source*/, int /*step_rows*/) const override { return 0; }
  int64_t adapters_workspace_bytes(const AdapterShape& /*shape*/, int /*step_rows*/) const override { return 0; }

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    validate(source);
    return std::make_unique<HostMatrix>(source);
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    validate_weights(source);
    return std::make_unique<HostExperts>(source);
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    validate_weights(shape, values);
    return std::make_unique<HostGroups>(shape, values);
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override {
    return std::make_unique<HostVector>(values);
  }
  std::unique_ptr<Adapters> make_adapters(const AdapterShape& shape) override {
    return std::make_unique<HostAdapters>(shape);
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    return std::make_unique<HostRows>(kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    validate(shape);
    return std::make_unique<HostCache>(shape, capacity);
  }

  void refill(Matrix& matrix, const MatrixSource& source) override {
    replace(static_cast<HostMatrix&>(matrix), source);
  }
  void refill(Experts& experts, const ExpertsSource& source) override {
    replace(static_cast<HostExperts&>(experts), source);
  }
  void refill(GroupedMatrix& matrix, std::span<const float> values) override {
    replace_values(static_cast<HostGroups&>(matrix).values, values);
  }
  void refill(Vector& vector, std::span<const float> values) override {
    replace_values(static_cast<HostVector&>(vector).values, values);
  }
  void refill(Adapters& adapters, int slot, std::span<const LowRankUpdate> updates) override {
    steps_.require_idle();
    static_cast<HostAdapters&>(adapters).refill(slot, updates);
  }

  void launch(const Step& step, int program_id, const StepProgram& program) override {
    steps_.launch(step, program_id, program, *operations_);
  }
  StepResult collect() override { return steps_.collect(); }

  void write_rows(std::span<const float> values, Rows& rows) override {
    store(Table(std::vector(values.begin(), values.end()), rows.width), rows, rows.kind);
  }
  std::vector<float> read_rows(const Rows& rows) override { return static_cast<const HostRows&>(rows).table.values; }
  double measure_read_ceiling() override {
    const Table memory(256, 1 << 19);
    const auto start = std::chrono::steady_clock::now();
    const auto read_row = [&](int64_t index) { dot(memory.row(index), memory.row(index)); };
    parallel_for(memory.rows(), read_row, threads_);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return static_cast<double>(std::span(memory.values).size_bytes()) / elapsed.count();
  }

 private:
  template <class Held, class Source>
  void replace(Held& held, Source source) const {
    steps_.require_idle();
    validate_refill(held.source, source);
    const std::vector<MatrixView*> before = views_of(held.source);
    const std::vector<MatrixView*> after = views_of(source);
    held.copies.resize(after.size());
    for (size_t i = 0; i < after.size(); ++i) take_over(*after[i], *before[i], held.copies[i]);
    held.source = std::move(source);
  }

  void replace_values(Floats held, ConstFloats values) const {
    steps_.require_idle();
    validate_refill(std::ssize(held), values);
    std::ranges::copy(values, held.begin());
  }

  int threads_;
  HostSteps steps_;
  std::unique_ptr<Operations> operations_ = make_operations(steps_, threads_);
};

}  // namespace
}  // namespace reference

std::unique_ptr<Backend> make_reference_backend(int threads) {
  return std::make_unique<reference::ReferenceBackend>(threads);
}

}  // namespace lockstep
