#pragma once

#include <span>
#include <vector>

#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

// RoPE for the rows of a step. Layers with the same frequencies share one computation of the angles.
class RopeTable {
 public:
  void prepare(std::span<const RopePosition> positions, const AttentionShape& shape, const Vector* frequencies,
               ThreadPool& pool);
  void rotate(int64_t row, float* head) const;

 private:
  std::vector<RopePosition> positions_;
  std::vector<float> frequencies_;
  float scale_ = 0;
  int spatial_pairs_ = 0;
  bool adjacent_pairs_ = false;
  std::vector<float> table_;  // per row, the cosines and then the sines
};

}  // namespace lockstep::cpu
