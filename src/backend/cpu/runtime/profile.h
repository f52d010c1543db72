#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "backend/cpu/gemm/gemm.h"

namespace lockstep::cpu {

// Adds up where steps spend their time, between start and finish.
class Profile {
 public:
  void start() {
    totals_.clear();
    is_running_ = true;
  }
  std::vector<OperationTime> finish() {
    is_running_ = false;
    return std::exchange(totals_, {});
  }

  // Runs `work`. Only a running profile calls `describe`, which gives the name, bytes and flops.
  template <class Work, class Describe>
  void time(const Work& work, const Describe& describe) {
    if (!is_running_) return work();
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    add(describe(), elapsed.count());
  }

 private:
  void add(const OperationTime& call, double seconds);

  bool is_running_ = false;
  std::vector<OperationTime> totals_;
};

// What one call has to move and compute.
OperationTime row_cost(const char* name, const FloatRows& rows);
OperationTime gemm_cost(const char* name, std::span<const Gemm> gemms);
OperationTime attention_cost(const Step& step, const AttentionShape& shape, KvType type);
OperationTime latent_cost(const Step& step, const LatentShape& shape);
OperationTime indexed_cost(const Step& step, const IndexedShape& shape);
OperationTime delta_cost(const Step& step, const DeltaShape& shape);

}  // namespace lockstep::cpu
