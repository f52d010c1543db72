#pragma once

#include <vector>

#include "backend/cpu/runtime/resources.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep::cpu {

// Shares a step's outputs among threads, or the vocabulary when there is only one output.
class Sampler {
 public:
  explicit Sampler(ThreadPool& pool) : pool_(pool), samplers_(pool.threads()) {}

  void run(const Step& step, const FloatRows& logits, int first, StepResult& result);

 private:
  ThreadPool& pool_;
  std::vector<HostSampler> samplers_;  // per thread
  HostSampler shared_sampler_;         // for a lone output
};

}  // namespace lockstep::cpu
