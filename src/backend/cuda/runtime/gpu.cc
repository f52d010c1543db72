#include "backend/cuda/runtime/gpu.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

// All models on a GPU share a stream. On two streams, two fused GEMVs could each hold SMs that the other waits for.
std::shared_ptr<Stream> process_stream(int device) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Stream>> shared;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Stream> stream = shared[device].lock();
  if (stream == nullptr) shared[device] = stream = std::make_shared<Stream>(make_stream());
  return stream;
}

}  // namespace

Gpu::Gpu(int device, const BackendOptions& options) : device_(device), activation_bits_(options.activation_bits) {
  check(cudaSetDevice(device), "starting");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "describing itself");
  name_ = properties.name;
  const GpuGeneration generation = generation_of(10 * properties.major + properties.minor, name_);
  numerics_ = generation.numerics;
  shared_limit_ = static_cast<int>(properties.sharedMemPerBlockOptin);
  features_ = {.sms = options.planned_sms > 0 ? options.planned_sms : properties.multiProcessorCount,
               .shared_bytes = std::min(shared_limit_, generation.most_shared_bytes),
               .instructions = generation.instructions};
  if (options.instruction_set == InstructionSet::kPortable) features_ = portable(features_);
  resident_blocks_ = std::min(features_.sms, properties.multiProcessorCount);
  stream_ = process_stream(device);
  recording_stream_ = make_stream();
  partials_ = allocate(kPartialsBytes);
  counters_ = allocate(int64_t{kCounters} * sizeof(int32_t));
}

void Gpu::synchronize() const { check(cudaStreamSynchronize(stream()), "finishing its work"); }

Buffer Gpu::reserve(int64_t bytes) const {
  constexpr int64_t kLargestShared = int64_t{1} << 20;  // The driver packs smaller buffers into shared pages.
  return bytes > kLargestShared ? Buffer::releasable(bytes, stream_->get()) : Buffer::on_device(bytes);
}

Buffer Gpu::allocate(int64_t bytes) const {
  Buffer buffer = reserve(bytes);
  allocated_ += allocated_bytes(bytes);
  clear(buffer);
  return buffer;
}

void Gpu::clear(const Buffer& buffer) const {
  if (buffer.bytes() > 0) check(cudaMemsetAsync(buffer.as(), 0, buffer.bytes(), stream()), "clearing memory");
}

void Gpu::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copying memory");
}

void Gpu::reserve_workspace(int64_t bytes) {
  if (bytes <= workspace_.bytes()) return;
  synchronize();
  workspace_ = {};
  workspace_ = allocate(bytes);
  invalidate_graphs();
}

std::vector<Label> Gpu::end_labels() {
  stamps_ = nullptr;
  return std::exchange(labels_, {});
}

void Gpu::hold(const void* owner, std::function<void()> launch) {
  release_held();
  holder_ = owner;
  held_ = std::move(launch);
}

void Gpu::release_held() {
  if (const auto launch = std::exchange(held_, nullptr)) launch();
}

uint64_t* Gpu::next_stamp(Label label) {
  if (stamps_ == nullptr || labels_.size() == kMaxStamps) return nullptr;
  labels_.push_back(std::move(label));
  return stamps_ + labels_.size() - 1;
}

void Gpu::launch_erased(const void* kernel, FeatureSet needs, const Grid& grid, void* args) {
  if (!configured_.contains(kernel)) {
    require_features(features_, needs);
    cudaFuncAttributes facts{};
    check(cudaFuncGetAttributes(&facts, kernel), "loading a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_limit_ - static_cast<int>(facts.sharedSizeBytes)),
          "configuring a kernel");
    // Kernels overlap on an SM only if they split its memory the same way.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "configuring a kernel");
    configured_.insert(kernel);
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (std::exchange(may_overlap_, features_.has(kDependentLaunch))) {
    attributes.at(count).id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes.at(count++).val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes.at(count).id = cudaLaunchAttributeClusterDimension;
    attributes.at(count++).val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.x, grid.y),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream(),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  if (grid.x > 0 && grid.y > 0) check(cudaLaunchKernelExC(&config, kernel, &args), "launching a kernel");
}

}  // namespace lockstep::cuda
