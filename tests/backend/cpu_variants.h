#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <functional>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/factory/factory.h"

namespace lockstep {

using Computation = std::function<std::vector<float>(Backend&)>;

inline std::vector<float> compute(const Computation& computation, const BackendOptions& options) {
  return computation(*make_backend(options));
}

inline int64_t differing_values(const std::vector<float>& left, const std::vector<float>& right) {
  int64_t count = std::abs(std::ssize(left) - std::ssize(right));
  for (size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    count += std::bit_cast<uint32_t>(left[i]) != std::bit_cast<uint32_t>(right[i]) ? 1 : 0;
  }
  return count;
}

inline double relative_l2(const std::vector<float>& got, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{got.at(i)} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / size);
}

// Runs with several thread counts and on each instruction set that the processor has, and returns the one result.
inline std::vector<float> compute_in_every_variant(const Computation& computation) {
  using enum InstructionSet;
  std::vector<float> expected = compute(computation, {Device::kCpu, 1});
  for (const auto& [threads, set] : {std::pair{2, kBest}, {5, kBest}, {2, kPortable}, {1, kAvx2}, {3, kAvx512}}) {
    if (!cpu_supports(set)) continue;
    const auto backend = make_backend({Device::kCpu, threads, set});
    EXPECT_EQ(differing_values(computation(*backend), expected), 0) << backend->info().hardware;
  }
  return expected;
}

}  // namespace lockstep
