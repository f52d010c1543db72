// The order of summation of native FP8. The tensor cores sum a block of 128 columns from zero, in four k32 steps and at
// reduced precision. Blocks are then scaled and added in FP32, first to last. mma.sync would round differently.
#pragma once

#include "backend/cuda/runtime/ptx.cuh"
#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/weights/native_layout.h"

namespace lockstep::cuda {

// The low half of a wgmma descriptor (see wgmma.cuh), in units of 16 bytes. The high half is constant, so stepping
// needs no 64-bit adds. The shuffle keeps the compiler from recomputing it inside loops.
__device__ inline uint32_t descriptor_at(uint32_t address, int column_stride = 1) {
  return __shfl_sync(kFullWarp, (address & 0x3ffff) >> 4 | column_stride << 16, 0);
}

// Eight tokens lie as [16 columns][token]. More have the 128-byte swizzle, as the weights do.
// clang-format off
#define LOCKSTEP_FP8_WGMMA(columns, names, first, second, keep, ...) \
  __device__ inline void wgmma_fp8(float (&d)[columns / 2], uint32_t weights, uint32_t inputs, int accumulate) { \
    asm volatile("{.reg .pred keep; setp.ne.b32 keep, " keep ", 0; .reg .b64 a, b; mov.b64 a, {" first ", 0x40000040};" \
                 "mov.b64 b, {" second ", (" #columns " > 8 ? 0x40000040 : 0)};" \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3 {%0,%1,%2,%3" names "}," \
                 "a, b, keep, 1, 1;}" : __VA_ARGS__ : "r"(weights), "r"(inputs), "r"(accumulate)); \
  }
LOCKSTEP_FP8_WGMMA(8, "", "%4", "%5", "%6", "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]))
LOCKSTEP_FP8_WGMMA(16, ",%4,%5,%6,%7", "%8", "%9", "%10", LOCKSTEP_SUMS_8(0))
LOCKSTEP_FP8_WGMMA(32, ",%4,%5," LOCKSTEP_NAMES_8 ",%14,%15", "%16", "%17", "%18", LOCKSTEP_SUMS_16(0))
LOCKSTEP_FP8_WGMMA(64, ",%4,%5," LOCKSTEP_NAMES_16 ",%22,%23,%24,%25,%26,%27,%28,%29,%30,%31", "%32", "%33", "%34",
                   LOCKSTEP_SUMS_32(0))
LOCKSTEP_FP8_WGMMA(128, ",%4,%5," LOCKSTEP_NAMES_32 ",%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
                   ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63", "%64", "%65", "%66", LOCKSTEP_SUMS_64(0))
// clang-format on

// Starts the sums of one block. `input_step` is what 32 columns add to the inputs' descriptor.
template <int kCount>
__device__ inline void start_block(float (&block)[kCount], uint32_t weights, uint32_t inputs, int input_step = 2) {
#pragma unroll
  for (int i = 0; i < 4; ++i) wgmma_fp8(block, weights + 2 * i, inputs + input_step * i, i > 0);
}

template <int kCount>
__device__ inline void add_block(float* total, const float (&block)[kCount], BlockScale scale) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] = fmaf(block[i], i / 2 % 2 == 0 ? scale.upper : scale.lower, total[i]);
}

// The block scales of one row tile, held by a warp and read by shuffle: lane l has block l of this 32 and of the next.
class BlockScales {
 public:
  static constexpr int kRun = 32;

  __device__ BlockScales(const BlockScale* scales, int row_tile, int blocks)
      : scales_(scales + int64_t{row_tile} * blocks), last_(blocks - 1), ahead_(load(0)) {}

  // Before the blocks from `first`, a multiple of kRun, and in order.
  __device__ void reach(int first) {
    held_ = ahead_;
    ahead_ = load(first + kRun);
  }
  __device__ BlockScale at(int block) const {
    return {__shfl_sync(kFullWarp, held_.upper, block), __shfl_sync(kFullWarp, held_.lower, block)};
  }

 private:
  __device__ BlockScale load(int first) const { return scales_[min(first + int(threadIdx.x % 32), last_)]; }

  const BlockScale* scales_;
  int last_;
  BlockScale held_;
  BlockScale ahead_;
};

}  // namespace lockstep::cuda
