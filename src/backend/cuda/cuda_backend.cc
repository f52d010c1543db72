#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>
#include <vector>

#include "backend/common/validation.h"
#include "backend/cuda/gemm/block_diagonal/block_diagonal.h"
#include "backend/cuda/indexed/plan.h"
#include "backend/cuda/lora/lora.h"
#include "backend/cuda/moe/decode_plan.h"
#include "backend/cuda/moe/weights.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/runtime/inspection.h"
#include "backend/cuda/runtime/parking.h"
#include "backend/cuda/runtime/row_transfer.h"
#include "backend/cuda/sampling/arguments.h"
#include "backend/cuda/weights/foreign_tensors.h"
#include "backend/device_clock.h"
#include "backend/sleeper.h"

namespace lockstep {
namespace cuda {
namespace {

constexpr int kPreferredStepRows = 2048;
constexpr int kHeadTile = 256;
// The up half of a gated matrix whose halves run apart takes so many tokens at a time as fit this.
constexpr int64_t kGatePairBytes = int64_t{64} << 20;
// Driver modules, graphs and local memory.
constexpr int64_t kDriverBytes = int64_t{256} << 20;

// Operations run one after another, so all share the workspace of the largest.
int64_t mixer_workspace_bytes(const CacheShape& shape, int step_rows) {
  int64_t bytes = 0;
  for (const auto& layer : shape.attention_layers)
    bytes = std::max(bytes, workspace_bytes(layer, shape.kv_type, step_rows));
  for (const auto& layer : shape.delta_layers) bytes = std::max(bytes, workspace_bytes(layer, step_rows));
  for (const auto& layer : shape.latent_layers) bytes = std::max(bytes, workspace_bytes(layer, step_rows));
  for (const auto& layer : shape.indexed_layers) bytes = std::max(bytes, workspace_bytes(layer, step_rows));
  for (const auto& layer : shape.ngram_layers) bytes = std::max(bytes, workspace_bytes(layer, step_rows));
  return bytes;
}

int64_t free_device_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reporting its memory");
  return static_cast<int64_t>(free);
}

// Each method that reaches the GPU selects it first. Operations run inside launch(), which has done so.
class CudaBackend final : public Backend,
                          public DeviceClock,
                          public Sleeper,
                          public ForeignTensors,
                          public PinnedRowTransfer {
 public:
  CudaBackend(int device, const BackendOptions& options)
      : ForeignTensors(gpu_), PinnedRowTransfer(gpu_), gpu_(device, options) {}
  ~CudaBackend() override {
    teardown_.emplace(gpu_.device());
    cudaStreamSynchronize(gpu_.stream());
  }

  // ---- Capabilities ----

  BackendInfo info() const override {
    return {.name = "cuda",
            .hardware = gpu_.name(),
            .numerics = fmt::format("cuda-4-{}{}", gpu_.numerics(), numerics_suffix(input_rule(gpu_))),
            .has_own_memory = true,
            .is_asynchronous = true,
            .preferred_step_rows = kPreferredStepRows,
            .head_tile = kHeadTile};
  }
  // These are the tests that the operations themselves make. Those of matrices and the cache come with their sizes.
  Support supports(const Needs& needs) const override try {
    if (Support support = support_by_sizes(*this, needs); !support) return support;
    check_hidden_size(needs.hidden);
    check_vocabulary(needs.vocabulary);
    check_patch_head_size(needs.patch_head_size);
    if (needs.hyper_connections) check_hyper_connections(needs.hidden, gpu_.features());
    for (const ExpertsSource* layer : needs.experts) check_shape(*layer, gpu_.resident_blocks(), input_rule(gpu_));
    return {};
  } catch (const Error& refusal) {
    return {refusal.what()};
  }

  // The fixed buffers exist before any plan, which counts them as working memory.
  int64_t free_bytes() const override {
    const DeviceScope scope(gpu_.device());
    return free_device_bytes() + fixed_bytes_;
  }
  int64_t matrix_bytes(const MatrixSource& source) const override {
    return DeviceMatrix::bytes_for(source, input_rule(gpu_));
  }
  int64_t grouped_bytes(const GroupShape& shape) const override { return DeviceGroups::bytes_for(shape); }
  int64_t experts_bytes(const ExpertsSource& source) const override {
    return DeviceExperts::bytes_for(source, input_rule(gpu_));
  }
  int64_t adapters_bytes(const AdapterShape& shape) const override { return DeviceAdapters::bytes_for(shape); }
  int64_t rows_bytes(RowsKind kind, int capacity, int width) const override {
    return DeviceRows::bytes_for(kind, capacity, width);
  }
  int64_t page_bytes(const CacheShape& shape) const override { return DeviceCache::page_bytes(shape); }
  int64_t slot_bytes(const CacheShape& shape) const override { return DeviceCache::slot_bytes(shape); }
  int64_t workspace_bytes(const CacheShape& shape, int step_rows) const override {
    return std::max(mixer_workspace_bytes(shape, step_rows), kGatePairBytes) + fixed_bytes_ + HostCopies::kRingBytes +
           kDriverBytes;
  }
  int64_t experts_workspace_bytes(const ExpertsSource& source, int step_rows) const override {
    return DeviceExperts::workspace_bytes(source, input_rule(gpu_), step_rows);
  }
  int64_t adapters_workspace_bytes(const AdapterShape& shape, int step_rows) const override {
    return plan_lora_workspace(shape, step_rows).bytes;
  }

  // ---- Allocator ----

  std::unique_ptr<Matrix> make_matrix(const MatrixSource& source) override {
    const DeviceScope scope(gpu_.device());
    auto matrix = std::make_unique<DeviceMatrix>(gpu_, packer_, source, input_rule(gpu_));
    if (matrix->gated && matrix->submatrices.size() > 1) {
      workspace_row_bytes_ = std::max(workspace_row_bytes_, int64_t{2} * DeviceRows::stride_for(matrix->outputs));
      reserve_workspace();
    }
    return matrix;
  }
  std::unique_ptr<GroupedMatrix> make_grouped(const GroupShape& shape, std::span<const float> values) override {
    const DeviceScope scope(gpu_.device());
    return std::make_unique<DeviceGroups>(gpu_, shape, values);
  }
  std::unique_ptr<Vector> make_vector(std::span<const float> values) override {
    const DeviceScope scope(gpu_.device());
    return std::make_unique<DeviceVector>(gpu_, values);
  }
  std::unique_ptr<Adapters> make_adapters(const AdapterShape& shape) override {
    const DeviceScope scope(gpu_.device());
    auto adapters = std::make_unique<DeviceAdapters>(gpu_, shape);
    adapter_shapes_.push_back(shape);
    reserve_workspace();
    return adapters;
  }
  std::unique_ptr<Rows> make_rows(RowsKind kind, int capacity, int width) override {
    const DeviceScope scope(gpu_.device());
    most_rows_ = std::max(most_rows_, capacity);
    reserve_workspace();
    return std::make_unique<DeviceRows>(gpu_, kind, capacity, width);
  }
  std::unique_ptr<Rows> make_patch_rows(RowsKind kind, int capacity, int width) override {
    const DeviceScope scope(gpu_.device());
    return std::make_unique<DeviceRows>(gpu_, kind, capacity, width);
  }
  std::unique_ptr<Cache> make_cache(const CacheShape& shape, const CacheCapacity& capacity) override {
    const DeviceScope scope(gpu_.device());
    auto cache = std::make_unique<DeviceCache>(gpu_, shape, capacity);
    runner_.plan_for(shape);
    cache_shapes_.push_back(shape);
    reserve_workspace();
    return cache;
  }
  std::unique_ptr<Experts> make_experts(const ExpertsSource& source) override {
    const DeviceScope scope(gpu_.device());
    auto experts = std::make_unique<DeviceExperts>(gpu_, packer_, source, expert_buffers_);
    expert_shapes_.emplace_back(source.shape, source.router.cols);
    reserve_workspace();
    return experts;
  }

  void refill(Matrix& matrix, const MatrixSource& source) override {
    const DeviceScope scope(idle_device());
    device_matrix(matrix).refill(packer_, source);
  }
  void refill(Experts& experts, const ExpertsSource& source) override {
    const DeviceScope scope(idle_device());
    static_cast<DeviceExperts&>(experts).refill(gpu_, packer_, source);
  }
  void refill(GroupedMatrix& matrix, std::span<const float> values) override {
    const DeviceScope scope(idle_device());
    static_cast<DeviceGroups&>(matrix).refill(gpu_, values);
  }
  void refill(Vector& vector, std::span<const float> values) override {
    const DeviceScope scope(idle_device());
    const Buffer& held = static_cast<DeviceVector&>(vector).values;
    validate_refill(held.bytes() / 4, values);
    gpu_.copy(held.as(), values.data(), held.bytes());
  }
  void refill(Adapters& adapters, int slot, std::span<const LowRankUpdate> updates) override {
    const DeviceScope scope(idle_device());
    static_cast<DeviceAdapters&>(adapters).refill(gpu_, slot, updates);
  }

  // ---- Sleeper ----

  int64_t sleep(Resources parked, Resources dropped) override {
    const DeviceScope scope(idle_device());
    Parking::Buffers lost = buffers_of(dropped);
    Parking::Buffers saved;
    for (Resource* resource : parked) {
      const auto* experts = dynamic_cast<const DeviceExperts*>(resource);
      for (const Buffer* buffer : buffers_of({&resource, 1})) {
        (experts != nullptr && experts->holds_only_copies(*buffer) ? lost : saved).push_back(buffer);
      }
    }
    return parking_.release(saved, lost);
  }
  void wake(Resources resources) override {
    const DeviceScope scope(idle_device());
    parking_.restore(buffers_of(resources));
    for (const Resource* resource : resources) {
      if (const auto* experts = dynamic_cast<const DeviceExperts*>(resource)) experts->empty_slots(gpu_);
    }
  }

  // ---- StepQueue ----

  void launch(const Step& step, int program_id, const StepProgram& program) override {
    const DeviceScope scope(gpu_.device());
    runner_.launch(step, program_id, [&] { program(operations_); });
  }
  StepResult collect() override {
    const DeviceScope scope(gpu_.device());
    return runner_.collect();
  }

  // ---- Diagnostics ----

  ExpertTraffic expert_traffic() override {
    const DeviceScope scope(gpu_.device());
    return operations_.expert_traffic();
  }
  void write_rows(std::span<const float> values, Rows& rows) override {
    const DeviceScope scope(gpu_.device());
    upload_rows(gpu_, values, device_rows(rows));
  }
  std::vector<float> read_rows(const Rows& rows) override {
    const DeviceScope scope(gpu_.device());
    return download_rows(gpu_, device_rows(rows));
  }
  double measure_read_ceiling() override {
    const DeviceScope scope(gpu_.device());
    return measure_read_rate(gpu_, free_device_bytes());
  }
  int64_t replayed_steps() const override { return runner_.replayed(); }
  void start_profile() override { runner_.start_profile(); }
  std::vector<OperationTime> finish_profile() override { return runner_.finish_profile(); }

  // ---- DeviceClock ----

  void mark_time() override {
    const DeviceScope scope(gpu_.device());
    check(cudaEventRecord(marks_.emplace_back(make_event()).get(), gpu_.stream()), "noting the time");
  }
  std::vector<double> take_marks() override {
    const DeviceScope scope(gpu_.device());
    gpu_.synchronize();
    const std::vector<Event> marks = std::exchange(marks_, {});
    std::vector<double> seconds(marks.size());
    for (size_t index = 1; index < marks.size(); ++index) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, marks[index - 1].get(), marks[index].get()), "reading the time");
      seconds[index] = seconds[index - 1] + milliseconds / 1e3;
    }
    return seconds;
  }
  int64_t recorded_steps() const override { return runner_.recorded(); }

 private:
  int idle_device() const {
    if (!runner_.is_idle()) fail("weights cannot be refilled while a step is outstanding");
    return gpu_.device();
  }

  // The workspace comes and goes with the cache.
  Parking::Buffers buffers_of(Resources resources) const {
    Parking::Buffers all;
    for (const Resource* resource : resources) {
      if (const auto* matrix = dynamic_cast<const DeviceMatrix*>(resource)) all.push_back(&matrix->memory());
      if (const auto* rows = dynamic_cast<const DeviceRows*>(resource)) all.push_back(&rows->memory());
      if (const auto* adapters = dynamic_cast<const DeviceAdapters*>(resource)) all.push_back(&adapters->memory());
      if (const auto* experts = dynamic_cast<const DeviceExperts*>(resource)) {
        std::ranges::copy(experts->memory(), std::back_inserter(all));
      }
      if (const auto* cache = dynamic_cast<const DeviceCache*>(resource)) {
        all.insert(all.end(), {&cache->pages().device, &cache->slots().device, &gpu_.workspace()});
      }
    }
    return all;
  }

  // Whatever order resources are made in, the workspace serves every one of them at the largest number of rows.
  void reserve_workspace() {
    int64_t bytes = std::min(most_rows_ * workspace_row_bytes_, kGatePairBytes);
    for (const auto& [shape, hidden] : expert_shapes_) {
      bytes = std::max(bytes, plan_expert_workspace(shape, hidden, most_rows_).bytes);
    }
    for (const CacheShape& shape : cache_shapes_) bytes = std::max(bytes, mixer_workspace_bytes(shape, most_rows_));
    for (const AdapterShape& shape : adapter_shapes_)
      bytes = std::max(bytes, adapters_workspace_bytes(shape, most_rows_));
    gpu_.reserve_workspace(bytes);
  }

  std::optional<DeviceScope> teardown_;  // first, so that it outlasts the other members
  Gpu gpu_;
  Packer packer_{gpu_};
  Parking parking_{gpu_};
  StepRunner runner_{gpu_};
  CudaOperations operations_{gpu_, runner_};
  int64_t fixed_bytes_ = gpu_.allocated();  // by the members above
  ExpertBuffers<std::weak_ptr> expert_buffers_;
  std::vector<std::pair<ExpertShape, int>> expert_shapes_;  // each with its hidden size
  std::vector<CacheShape> cache_shapes_;
  std::vector<AdapterShape> adapter_shapes_;
  std::vector<Event> marks_;
  int most_rows_ = 0;
  int64_t workspace_row_bytes_ = 0;  // for the up half of a gated matrix whose halves run apart
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  const int device = options.gpu ? *options.gpu : cuda::current_device();
  const cuda::DeviceScope scope(device);
  return std::make_unique<cuda::CudaBackend>(device, options);
}

}  // namespace lockstep
