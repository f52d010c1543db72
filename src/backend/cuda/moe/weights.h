#pragma once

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

// What a layer may share with others.
struct ExpertBuffers {
  std::shared_ptr<Buffer> exchange;  // zeroed
  std::shared_ptr<Buffer> passing;   // where a step's experts go when the slots do not suffice
  std::shared_ptr<Buffer> stage;     // pinned, for experts on disk
};

// One layer's experts: all on the GPU, or in pinned host memory or a file, with slots on the GPU for those used last.
class DeviceExperts final : public Experts {
 public:
  DeviceExperts(Gpu& gpu, Packer& packer, const ExpertsSource& source, ExpertBuffers buffers);
  static int64_t bytes_for(const ExpertsSource& source);
  static int64_t exchange_bytes(const ExpertsSource& source);
  static int64_t passing_bytes(const ExpertsSource& source);
  static int64_t stage_bytes(const ExpertsSource& source);

  bool is_cached() const { return slots_ < shape.experts; }
  // These three fill in what concerns the weights.
  MoeDecodeArgs decode_args(int tokens, const Gpu& gpu) const;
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
  const ExpertBuffers buffers_;
  Buffer device_;
  Buffer host_;
  Buffer cache_;
  Buffer shared_;
  Buffer bias_;
};

}  // namespace lockstep::cuda
