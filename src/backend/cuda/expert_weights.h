#pragma once

#include <optional>

#include "backend/cuda/expert_file.h"
#include "backend/cuda/kernels/expert_arguments.h"
#include "backend/cuda/matrix.h"
#include "backend/cuda/plan/expert_plan.h"

namespace lockstep::cuda {

struct PackedExpert {
  PackedPanel gate_up;
  PackedPanel down;
};

// What the layers that are not all on the GPU share.
struct ExpertTransit {
  std::shared_ptr<Buffer> passing;  // where a step's experts go when the slots do not suffice
  std::shared_ptr<Buffer> stage;    // pinned, for experts on disk
};

// One layer's experts: all on the GPU, or in pinned host memory or a file, with slots on the GPU for those used last.
class DeviceExperts final : public Experts {
 public:
  DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source, const ExpertTransit& transit);
  static int64_t bytes_for(const ExpertsSource& source);
  static int64_t passing_bytes(const ExpertsSource& source);
  static int64_t stage_bytes(const ExpertsSource& source);

  bool is_cached() const { return slots_ < shape.experts; }
  // These three fill in what concerns the weights.
  RouterLogits router_logits(const float* values, int stride) const;
  RouteArgs route_args() const;
  FetchArgs fetch_args() const;

  const ExpertShape shape;
  const DeviceMatrix router;
  PackedExpert routed;  // at place 0
  std::optional<PackedExpert> shared;
  int places_per_expert = 0;
  std::optional<ExpertFile> file;

 private:
  int place_of(const Buffer& buffer) const;

  const int slots_;
  std::shared_ptr<Buffer> passing_;
  Buffer device_;
  Buffer host_;
  Buffer cache_;
  Buffer shared_;
  Buffer bias_;
};

}  // namespace lockstep::cuda
