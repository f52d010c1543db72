// A block-diagonal matrix: MLA absorbs its key and value projections with one, and KDA widens its low-rank gates.
#pragma once

#include <span>

#include "backend/cuda/runtime/resources.h"

namespace lockstep::cuda {

// Fails on a shape that no kernel runs.
void check_shape(const GroupShape& shape);

class DeviceGroups final : public GroupedMatrix {
 public:
  DeviceGroups(Gpu& gpu, const GroupShape& shape, std::span<const float> values);
  static int64_t bytes_for(const GroupShape& shape);
  void refill(Gpu& gpu, std::span<const float> values) const;

  const GroupShape shape;
  Buffer weights;

 private:
  GraphDependency dependency_;
};

}  // namespace lockstep::cuda
