#pragma once

#include <deque>
#include <functional>

#include "backend/cpu/runtime/resources.h"
#include "backend/sampling/host_sampler.h"

namespace lockstep::cpu {

// Runs each step to its end when it is launched, and keeps what it sampled until that is collected.
class StepQueue {
 public:
  explicit StepQueue(ThreadPool& pool) : pool_(pool), samplers_(pool.threads()) {}

  void launch(const Step& step, const std::function<void()>& program);
  StepResult collect();

  // These serve the running program.
  const Step& step() const;
  std::span<const TokenId> tokens() const { return tokens_; }  // with the drawn ones filled in
  std::span<const StepOutput> outputs(int first, int64_t count) const;
  void sample(const FloatRows& logits, int first);

 private:
  ThreadPool& pool_;
  std::vector<HostSampler> samplers_;  // per thread
  HostSampler shared_sampler_;         // for a lone output, whose vocabulary the threads share
  const Step* step_ = nullptr;
  std::vector<TokenId> tokens_;
  std::vector<TokenId> drawn_;  // by the previous step
  StepResult result_;
  std::deque<StepResult> finished_;
};

}  // namespace lockstep::cpu
