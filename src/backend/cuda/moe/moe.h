#pragma once

#include "backend/cuda/moe/weights.h"
#include "backend/cuda/gemm/gemm.h"

namespace lockstep::cuda {

// Makes and runs expert layers, and owns what they share.
class ExpertRunner {
 public:
  ExpertRunner(Gpu& gpu, StepRunner& runner, Packer& packer, Products& products)
      : gpu_(gpu), runner_(runner), packer_(packer), products_(products) {}

  static int64_t workspace_bytes(const ExpertsSource& source, int step_rows);
  std::unique_ptr<Experts> make(const ExpertsSource& source);
  // What the layers made so far need for steps of so many tokens.
  int64_t spill_bytes(int step_rows) const;

  void add_normalize(const DeviceRows& in, const Experts& experts, DeviceRows& stream, const Norm& norm,
                     DeviceRows& normalized);
  void mix(const DeviceRows& in, const DeviceRows& routed_by, const Experts& experts, DeviceRows& branch);
  ExpertTraffic traffic();

 private:
  Gpu& gpu_;
  StepRunner& runner_;
  Packer& packer_;
  Products& products_;
  Buffer traffic_ = gpu_.allocate(sizeof(ExpertTraffic));
  std::weak_ptr<Buffer> mailbox_;
  std::weak_ptr<Buffer> passing_;
  std::weak_ptr<Buffer> stage_;
  std::vector<std::pair<ExpertShape, int>> shapes_;
};

}  // namespace lockstep::cuda
