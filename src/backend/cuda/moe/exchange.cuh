// A flag-in-data exchange between the blocks of one launch. The receiver polls the data itself, so a word arrives in
// one trip through L2, where a fence, a flag and a load would take three. Words are sent inverted, so that zero means
// "not yet". That is safe because GPU arithmetic never gives a float or a BF16 with every bit set.
#pragma once

#include "backend/cuda/runtime/ptx.cuh"
#include "base/integers.h"

namespace lockstep::cuda {

// All blocks must be resident. Under MPS another process's kernel may hold their SMs, and then polling traps.
inline constexpr int kMostPolls = 1 << 25;

// Launches use the buffer's two halves in turn, and each zeroes the other half for the next. A graph cannot pass the
// turn as an argument, so a counter keeps it: one thread of every block calls this before the next kernel may start,
// and together they add exactly kLaunchTickets.
__device__ inline int take_exchange_half(uint32_t* tickets) {
  constexpr uint32_t kLaunchTickets = 1 << 16;
  const bool is_first = (blockIdx.x | blockIdx.y) == 0;
  return atomicAdd(tickets, is_first ? kLaunchTickets + 1 - gridDim.x * gridDim.y : 1) / kLaunchTickets % 2;
}

// Called by one warp of every block, after the wait for the previous kernel.
__device__ inline void clear_exchange(uint8_t* half, int bytes) {
  const int first = (blockIdx.y * gridDim.x + blockIdx.x) * 32 + threadIdx.x % 32;
#pragma unroll 1
  for (int unit = first; unit < bytes / 16; unit += gridDim.x * gridDim.y * 32)
    reinterpret_cast<uint4*>(half)[unit] = {};
}

__device__ inline void send_word(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(~word) : "memory");
}

__device__ inline void send_unit(uint4* to, const float (&four)[4]) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(~__float_as_uint(four[0])),
               "r"(~__float_as_uint(four[1])), "r"(~__float_as_uint(four[2])), "r"(~__float_as_uint(four[3]))
               : "memory");
}

__device__ inline uint32_t receive_word(const void* from) {
  uint32_t word = 0;
  for (int polls = 0; word == 0; ++polls) {
    if (polls == kMostPolls) __trap();
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  }
  return ~word;
}

__device__ inline bool has_arrived(uint4 unit) { return min(min(unit.x, unit.y), min(unit.z, unit.w)) != 0; }

__device__ inline void poll_unit(uint4& unit, const uint4* from) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
               : "l"(from)
               : "memory");
}

// Two adjacent units.
__device__ inline void receive_words(uint32_t (&words)[8], const void* from) {
  uint4 low = {};
  uint4 high = {};
#pragma unroll 1
  for (int polls = 0; !has_arrived(low) || !has_arrived(high); ++polls) {
    if (polls == kMostPolls) __trap();
    poll_unit(low, static_cast<const uint4*>(from));
    poll_unit(high, static_cast<const uint4*>(from) + 1);
  }
  const uint32_t sent[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = ~sent[i];
}

// Called by a whole warp. A lane asks for several units at once, and again only for those that were missing.
__device__ inline void receive_units(uint4* to, const uint4* from, int count) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < count; first += 32 * kAtOnce) {
    uint4 units[kAtOnce] = {};
    uint32_t missing = (1 << min(kAtOnce, ceil_div(count - first, 32))) - 1;
#pragma unroll 1
    for (int polls = 0; missing != 0; ++polls) {
      if (polls == kMostPolls) __trap();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if ((missing >> i & 1) != 0) poll_unit(units[i], from + first + 32 * i);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if ((missing >> i & 1) == 0 || !has_arrived(units[i])) continue;
        to[first + 32 * i] = {~units[i].x, ~units[i].y, ~units[i].z, ~units[i].w};
        missing ^= 1 << i;
      }
    }
  }
  __syncwarp();
}

}  // namespace lockstep::cuda
