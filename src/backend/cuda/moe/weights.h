#pragma once

#include <array>
#include <memory>
#include <optional>

#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/moe/expert_file.h"
#include "backend/cuda/moe/plan.h"
#include "backend/cuda/weights/matrix.h"

namespace lockstep::cuda {

struct PackedExpert {
  PackedSubmatrix gate_up;
  PackedSubmatrix down;
};

// Buffers that layers take turns to use. Each layer keeps its own alive, and a larger layer starts a new one.
template <template <class> class Pointer>
struct ExpertBuffers {
  Pointer<Buffer> exchange;  // zeroed, for the decode kernel
  Pointer<Buffer> passing;   // takes the experts of a step that find no slot
  Pointer<Buffer> stage;     // pinned, for experts on disk
};

// One layer's experts: all on the GPU, or in pinned host memory or a file, with slots on the GPU for those used last.
class DeviceExperts final : public Experts {
 public:
  DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source, ExpertBuffers<std::weak_ptr>& latest);
  static int64_t bytes_for(const ExpertsSource& source, const InputRule& rule);
  static int64_t workspace_bytes(const ExpertsSource& source, const InputRule& rule, int step_rows);
  void refill(Gpu& gpu, Packer& packer, const ExpertsSource& source);

  // For sleep. The slots of offloaded experts need not be parked, if they are emptied afterwards.
  std::array<const Buffer*, 3> memory() const { return {&device_, &shared_, &router.memory()}; }
  bool holds_only_copies(const Buffer& buffer) const { return is_cached() && &buffer == &device_; }
  void empty_slots(Gpu& gpu) const { gpu.clear(cache_); }

  bool is_cached() const { return slots_ < shape.experts; }
  bool is_native() const { return routed.gate_up.shape.packing == Packing::kNativeFp8; }
  Routing routing() const { return {shape, bias_.as<float>()}; }
  const Buffer& exchange() const { return *buffers_.exchange; }
  // These two fill in what concerns the weights.
  RouteArgs route_args() const;
  FetchArgs fetch_args() const;

  const ExpertShape shape;
  DeviceMatrix router;
  PackedExpert routed;  // at place 0
  std::optional<PackedExpert> shared;
  int places_per_expert = 0;
  std::optional<ExpertFile> file;

 private:
  void fill(Gpu& gpu, Packer& packer, const ExpertsSource& source);
  int place_of(const Buffer& buffer) const;

  const int slots_;
  const ExpertsSource layout_;  // its data is not read
  ExpertBuffers<std::shared_ptr> buffers_;
  Buffer device_;
  Buffer host_;
  Buffer cache_;
  Buffer shared_;
  Buffer bias_;
};

}  // namespace lockstep::cuda
