// The arithmetic that quantises activations. Each row has one scale, so nothing depends on its neighbours.
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/runtime/arithmetic.cuh"
#include "formats/scalars.h"

namespace lockstep::cuda {

// The largest magnitude of so many pairs of BF16, as the bits of a float. A NaN is larger than any.
template <int kCount>
__device__ uint32_t peak_of(const uint32_t (&pairs)[kCount]) {
  uint32_t both = 0;
#pragma unroll
  for (const uint32_t pair : pairs) both = __vmaxu2(both, pair & 0x7fff7fff);
  return max(both << 16, both & 0xffff0000);
}

// The E4M3 codes of four BF16 values times `factor`.
__device__ inline uint32_t fp8_codes(uint2 four, float factor) {
  const float4 x = widen(four) * factor;
  if constexpr (kIsAmpere) return __nv_fp8x4_e4m3(x).__x;
  uint32_t word;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
  return word;
}

// Sixteen neighbouring activations.
struct Sixteen {
  static constexpr int kCols = 16;
  uint32_t pairs[8] = {};

  __device__ void load(const Bf16* from) {
    const uint4 low = reinterpret_cast<const uint4*>(from)[0];
    const uint4 high = reinterpret_cast<const uint4*>(from)[1];
    *this = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  // For values that need not stay in L2.
  __device__ void load_once(const Bf16* from) {
    const uint4 low = __ldcs(reinterpret_cast<const uint4*>(from));
    const uint4 high = __ldcs(reinterpret_cast<const uint4*>(from) + 1);
    *this = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ uint32_t peak() const { return peak_of(pairs); }

  __device__ uint4 to_fp8(float factor) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = fp8_codes({pairs[2 * i], pairs[2 * i + 1]}, factor);
    return {words[0], words[1], words[2], words[3]};
  }
};

// The scale that maps the row's peak to `largest`. It is never zero, so that a row of zeros has an inverse scale.
__device__ inline float row_scale(uint32_t peak, float largest) {
  return __uint_as_float(max(peak, __float_as_uint(0x1p-100F))) * (1 / largest);
}

}  // namespace lockstep::cuda
