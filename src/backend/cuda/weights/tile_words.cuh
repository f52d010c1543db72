// What the weight tiles of all packings are made of. tiles.cuh describes them.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/weights/packing.h"

namespace lockstep::cuda {

// 32-bit words that each lane loads together, in planes that are free of bank conflicts.
template <int kCount>
struct Words {
  static constexpr int kPlane = kCount % 4 == 0 ? 4 : kCount;
  uint32_t word[kCount];

  __device__ static int index(int owner, int owners, int i) {
    return (i / kPlane * owners + owner) * kPlane + i % kPlane;
  }

  __device__ void load(const uint8_t* from, int owner, int owners) {
    const auto* words = reinterpret_cast<const uint32_t*>(from);
#pragma unroll
    for (int i = 0; i < kCount; i += kPlane) {
      const uint32_t* first = words + index(owner, owners, i);
      if constexpr (kPlane == 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(first);
        word[i] = four.x;
        word[i + 1] = four.y;
        word[i + 2] = four.z;
        word[i + 3] = four.w;
      } else if constexpr (kPlane == 2) {
        const uint2 two = *reinterpret_cast<const uint2*>(first);
        word[i] = two.x;
        word[i + 1] = two.y;
      } else {
        word[i] = *first;
      }
    }
  }

  // For barrier_arrive_after: a word that depends on every load.
  __device__ uint32_t dependency() const {
    uint32_t all = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += kPlane) all |= word[i];
    return all;
  }

  __device__ void store(uint8_t* to, int owner, int owners) const {
    for (int i = 0; i < kCount; ++i) reinterpret_cast<uint32_t*>(to)[index(owner, owners, i)] = word[i];
  }
};

__device__ inline __nv_bfloat162 as_pair(uint32_t bits) { return *reinterpret_cast<__nv_bfloat162*>(&bits); }
__device__ inline uint32_t as_bits(__nv_bfloat162 pair) { return *reinterpret_cast<uint32_t*>(&pair); }

// The low half of `both_rows` belongs to row g, the high half to row g + 8.
__device__ inline __nv_bfloat162 for_row_of(int pair, uint32_t both_rows) {
  return pair % 2 == 0 ? __low2bfloat162(as_pair(both_rows)) : __high2bfloat162(as_pair(both_rows));
}

__device__ inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(where_set), "r"(elsewhere), "r"(mask));
  return result;
}

// Calls use(pair, half, element) for the lane's 32 weights. `read(row, column)` gives an Element.
template <class Read, class Use>
__device__ void for_own_elements(int lane, Read read, Use use) {
#pragma unroll 1
  for (int i = 0; i < 32; ++i) {
    const int pair = i / 2;
    use(pair, i % 2, read(lane / 4 + 8 * (pair % 2), pair / 2 * 8 + lane % 4 * 2 + i % 2));
  }
}

}  // namespace lockstep::cuda
