// The tables that MoE's routing kernel writes for the kernels after it.
#pragma once

#include <cstdint>

#include "backend/cuda/weights/packing.h"

namespace lockstep::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxActiveExperts = 16;
// An expert's place is its distance from the layer's base address in these units. It is also a TMA coordinate, so one
// tensor map reaches every expert, wherever it lies.
inline constexpr int kPlaceBytes = kSubmatrixAlignment;
inline constexpr int kPlaceLimit = 0x7fffffff;

// Some of one expert's tokens, as entries of the routing kernel's lists.
struct alignas(16) ExpertTile {
  int32_t place = 0;
  int32_t first_row = 0;
  int32_t end_row = 0;
};

// One of a token's choices.
struct alignas(16) ExpertChoice {
  int32_t expert = 0;
  int32_t row = 0;  // of the routed experts' outputs
  float weight = 0;
};

struct ExpertMiss {
  int32_t expert = 0;
  int32_t place = 0;
};

struct ExpertMisses {
  int32_t count;
  ExpertMiss list[kMaxExperts];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
};

// What routing leaves for the kernels after it.
struct ExpertDirectory {
  int32_t tiles;
  ExpertMisses misses;
  int32_t place[kMaxExperts];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
};

}  // namespace lockstep::cuda
