#pragma once

#include <optional>

#include "backend/cuda/kernels/expert_arguments.h"
#include "backend/cuda/matrix.h"
#include "backend/cuda/plan/expert_plan.h"

namespace lockstep::cuda {

struct PackedExpert {
  PackedPanel gate_up;
  PackedPanel down;
};

// One layer's experts: all on the GPU, or in pinned host memory with slots on the GPU for those used last.
class DeviceExperts final : public Experts {
 public:
  // `passing` holds passing_bytes, and is where a step's experts go when the slots do not suffice.
  DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source, std::shared_ptr<Buffer> passing);
  static int64_t bytes_for(const ExpertsSource& source);
  static int64_t passing_bytes(const ExpertsSource& source);

  bool is_on_host() const { return host_.bytes() > 0; }
  // These two fill in what concerns the weights.
  RouteArgs route_args() const;
  FetchArgs fetch_args() const;

  const ExpertShape shape;
  const DeviceMatrix router;
  PackedExpert routed;  // at place 0
  std::optional<PackedExpert> shared;
  int places_per_expert = 0;

 private:
  int place_of(const Buffer& buffer) const;

  const int slots_;
  std::shared_ptr<Buffer> passing_;
  Buffer device_;
  Buffer host_;
  Buffer cache_;
  Buffer shared_;
};

}  // namespace lockstep::cuda
