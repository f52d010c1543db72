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

// Called by a whole warp. A lane receives the first `count` of kWords words that lie `stride` apart.
template <int kWords>
__device__ void receive_strided(uint32_t (&words)[kWords], const float* from, int stride, int count) {
#pragma unroll
  for (uint32_t& word : words) word = 1;
#pragma unroll 1
  for (int polls = 0;; ++polls) {
    uint32_t least = 1;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (i < count)
        asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(words[i]) : "l"(from + i * stride) : "memory");
    }
#pragma unroll
    for (const uint32_t word : words) least = min(least, word);
    if (__all_sync(kFullWarp, least != 0)) break;
    if (polls == kMostPolls) __trap();
  }
#pragma unroll
  for (uint32_t& word : words) word = ~word;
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

// Called by a whole warp, which asks for several units a lane at once.
__device__ inline void receive_units(uint4* to, const uint4* from, int count) {
  constexpr int kAtOnce = 2;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = 0; first < count; first += 32 * kAtOnce) {
    uint4 units[kAtOnce];
    int at[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) at[i] = min(first + 32 * i + lane, count - 1);
#pragma unroll 1
    for (int polls = 0;; ++polls) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) poll_unit(units[i], from + at[i]);
      if (__all_sync(kFullWarp, has_arrived(units[0]) && has_arrived(units[kAtOnce - 1]))) break;
      if (polls == kMostPolls) __trap();
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) to[at[i]] = {~units[i].x, ~units[i].y, ~units[i].z, ~units[i].w};
  }
  __syncwarp();
}

}  // namespace lockstep::cuda
