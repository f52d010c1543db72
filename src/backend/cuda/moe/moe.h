#pragma once

#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/moe/weights.h"

namespace lockstep::cuda {

// Makes and runs expert layers, and owns what they share.
class ExpertRunner {
 public:
  ExpertRunner(Gpu& gpu, StepRunner& runner, Packer& packer, Gemms& gemms)
      : gpu_(gpu), runner_(runner), packer_(packer), gemms_(gemms) {}

  static int64_t workspace_bytes(const ExpertsSource& source, int step_rows);
  std::unique_ptr<Experts> make(const ExpertsSource& source);
  // What the layers made so far need for steps of so many tokens.
  int64_t step_workspace_bytes(int step_rows) const;

  void add_normalize(const DeviceRows& in, const Experts& experts, DeviceRows& residual, const Norm& norm,
                     DeviceRows& normalized);
  void mix(const DeviceRows& in, const DeviceRows& routed_by, const Experts& experts, DeviceRows& branch);
  ExpertTraffic traffic();

 private:
  Gpu& gpu_;
  StepRunner& runner_;
  Packer& packer_;
  Gemms& gemms_;
  Buffer traffic_ = gpu_.allocate(sizeof(ExpertTraffic));
  std::weak_ptr<Buffer> exchange_;
  std::weak_ptr<Buffer> passing_;
  std::weak_ptr<Buffer> stage_;
  std::vector<std::pair<ExpertShape, int>> shapes_;
};

}  // namespace lockstep::cuda
