// The arithmetic that quantises activations. Each row has one scale, so nothing depends on its neighbours.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"
#include "formats/scalars.h"

namespace lockstep::cuda {

// Sixteen neighbouring activations.
struct Sixteen {
  static constexpr int kCols = 16;
  uint32_t pairs[8] = {};

  __device__ void load(const Bf16* from) {
    const uint4 low = reinterpret_cast<const uint4*>(from)[0];
    const uint4 high = reinterpret_cast<const uint4*>(from)[1];
    *this = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  // The largest magnitude, as the bits of a float. A NaN is larger than any.
  __device__ uint32_t peak() const {
    uint32_t both = 0;
#pragma unroll
    for (const uint32_t pair : pairs) both = __vmaxu2(both, pair & 0x7fff7fff);
    return max(both << 16, both & 0xffff0000);
  }

  __device__ uint4 to_fp8(float factor) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 x = widen(uint2{pairs[2 * i], pairs[2 * i + 1]}) * factor;
      asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
          "mov.b32 %0, {low, high};}"
          : "=r"(words[i])
          : "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
    }
    return {words[0], words[1], words[2], words[3]};
  }
};

// The scale that maps the row's peak to `largest`. It is never zero, so that a row of zeros has an inverse scale.
__device__ inline float row_scale(uint32_t peak, float largest) {
  return __uint_as_float(max(peak, __float_as_uint(0x1p-100F))) * (1 / largest);
}

}  // namespace lockstep::cuda
