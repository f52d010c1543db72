#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "engine/scheduler.h"

namespace lockstep {

struct Observation {
  TokenId token = 0;
  float logprob = 0;
  uint64_t logits_hash = 0;
};

// For each request, what each position of its reply was when it ran alone.
using Baseline = std::vector<std::map<int, Observation>>;

uint64_t hash_bytes(const void* data, size_t size);

// A scheduler with an empty cache, whose results are held against a baseline as they come.
class Trial {
 public:
  static constexpr int kUncompared = -1;

  Trial(Executor& executor, const EngineOptions& options, const Baseline& baseline, Drafters drafters = {},
        MaskRunner* mask_runner = nullptr);

  // `index` names the baseline's request that this one must agree with, wherever both have a position.
  void add(int index, Request request);
  void step();
  void finish();
  void run(int index, Request request);
  Scheduler& scheduler() { return scheduler_; }

  EngineStatistics statistics() const { return scheduler_.statistics(); }
  // Of the request added last.
  const std::map<int, Observation>& observed() const { return observed_; }
  int64_t compared() const { return compared_; }
  // The first that was seen; empty if there was none.
  const std::string& difference() const { return difference_; }

 private:
  void observe(RequestId id, int index, int position, const OutputToken& token);

  const Baseline& baseline_;
  Scheduler scheduler_;
  RequestId last_id_ = 0;
  std::map<int, Observation> observed_;
  int64_t compared_ = 0;
  std::string difference_;
};

}  // namespace lockstep
