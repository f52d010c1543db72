#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/handles.h"
#include "backend/devices.h"

namespace lockstep::cuda {

struct Grid {
  int x = 1;
  int y = 1;
  int threads = 256;
  int shared_bytes = 0;
  int cluster = 1;  // blocks along x, for a kernel that does not fix it
};

// What a launch is, for profiles.
struct Label {
  std::string name;
  double bytes = 0;
  double flops = 0;
};

// The card, its one CUDA stream, and the memory that operations share.
class Gpu {
 public:
  static constexpr int kCounters = 1024;
  static constexpr int kMaxStamps = 8192;

  // The caller has selected `device`.
  Gpu(int device, const BackendOptions& options);

  int device() const { return device_; }
  const GpuFeatures& features() const { return features_; }
  const std::string& name() const { return name_; }
  std::string_view numerics() const { return numerics_; }
  int activation_bits() const { return activation_bits_; }
  // The most for one block, which exceeds that of `features` where the card stands in for another.
  int card_shared_bytes() const { return shared_limit_; }
  // The largest grid of one block for each SM that is sure to be resident at once.
  int resident_blocks() const { return resident_blocks_; }
  cudaStream_t stream() const { return recording_ ? recording_stream_.get() : stream_->get(); }
  // While a graph is recorded, launches go to a stream that no other thread uses.
  void set_recording(bool recording) { recording_ = recording; }
  void synchronize() const;

  // Memory that is not cleared. Unless it is small, sleep can give it back.
  Buffer reserve(int64_t bytes) const;
  // All three are in stream order. New memory is zeroed.
  Buffer allocate(int64_t bytes) const;
  void clear(const Buffer& buffer) const;
  void copy(void* to, const void* from, int64_t bytes) const;
  // All that `allocate` has taken so far, freed or not.
  int64_t allocated() const { return allocated_; }

  // kPartialsBytes, for split-K and KV splits.
  float* partials() const { return partials_.as<float>(); }
  // Grid barriers and MoE routing share these, so every kernel leaves them zero.
  int32_t* counters() const { return counters_.as<int32_t>(); }
  // For an operation's intermediate results. Nothing in it outlives the operation.
  const Buffer& workspace() const { return workspace_; }
  void reserve_workspace(int64_t bytes);

  // Counts the events after which recorded graphs may name freed memory.
  int generation() const { return generation_; }
  void invalidate_graphs() { ++generation_; }

  // Inside a step each kernel may start before the one ahead of it has ended. This stops the next from doing so.
  void serialize_next_launch() { may_overlap_ = false; }
  template <class Args>
  void launch(Kernel<Args> kernel, const Grid& grid, Args args, Label label) {
    release_held();
    args.stamp = next_stamp(std::move(label));
    launch_stamped(kernel, grid, args);
  }
  template <class Args>
  void launch_stamped(Kernel<Args> kernel, const Grid& grid, Args& args) {
    launch_erased(reinterpret_cast<const void*>(kernel.function), kernel.needs, grid, &args);
  }
  template <class Args>
  void launch(const KernelShape<Args>& shape, int x, int y, const Args& args, Label label) {
    launch(shape.kernel, {x, y, shape.threads, shape.shared_bytes}, args, std::move(label));
  }

  // Defers a launch that later operations may still fuse into. It is made before any other launch, or on release.
  void hold(const void* owner, std::function<void()> launch);
  bool is_holding(const void* owner) const { return held_ != nullptr && holder_ == owner; }
  void drop_held() { held_ = nullptr; }
  void release_held();

  // Until end_labels, each launch notes in `stamps` when its inputs became ready.
  void begin_labels(uint64_t* stamps) { stamps_ = stamps; }
  uint64_t* next_stamp(Label label);
  std::vector<Label> end_labels();

 private:
  void launch_erased(const void* kernel, FeatureSet needs, const Grid& grid, void* args);

  int device_;
  GpuFeatures features_;
  std::string name_;
  std::string numerics_;
  int activation_bits_;
  int shared_limit_ = 0;
  int resident_blocks_ = 0;
  std::shared_ptr<Stream> stream_;
  Stream recording_stream_;
  bool recording_ = false;
  std::function<void()> held_;
  const void* holder_ = nullptr;
  mutable int64_t allocated_ = 0;
  Buffer partials_;
  Buffer counters_;
  Buffer workspace_;
  int generation_ = 0;
  bool may_overlap_ = false;
  std::set<const void*> configured_;
  uint64_t* stamps_ = nullptr;
  std::vector<Label> labels_;
};

}  // namespace lockstep::cuda
