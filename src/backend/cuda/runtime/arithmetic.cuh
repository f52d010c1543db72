// Every formula that more than one kernel computes stands here once. Kernels are built with -fmad=false,
// so the compiler cannot fuse one copy differently from another.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float fast_exp(float x) { return fast_exp2(x * kLog2E); }
__device__ inline float sigmoid(float x) { return fast_reciprocal(1.0F + fast_exp(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). A NaN stays one.
__device__ inline float apply_gate(float gate, float up, const GateCurve& curve) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(curve.limit));
  up = clamp_magnitude(up, curve.limit) + curve.up_offset;
  return gate * fast_reciprocal(1.0F + fast_exp2(gate * fmaf(curve.cubic * gate, gate, curve.linear))) * up;
}

__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ inline uint32_t pack_f16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ inline Bf16 round_to_bf16(float x) { return static_cast<Bf16>(pack_bf16(x, 0)); }
__device__ inline float widen(Bf16 x) { return __uint_as_float(uint32_t{x} << 16); }
__device__ inline float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }
__device__ inline float2 unpack_f16(uint32_t pair) { return __half22float2(*reinterpret_cast<__half2*>(&pair)); }

__device__ inline float4 widen(uint2 four) {
  return {low_bf16(four.x), high_bf16(four.x), low_bf16(four.y), high_bf16(four.y)};
}

__device__ inline float4 load_four(const Bf16* from) { return widen(*reinterpret_cast<const uint2*>(from)); }
__device__ inline float4 load_four(const float* from) { return *reinterpret_cast<const float4*>(from); }

__device__ inline uint2 narrow(float4 x) { return {pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)}; }
__device__ inline void store_four(Bf16* to, float4 x) { *reinterpret_cast<uint2*>(to) = narrow(x); }
__device__ inline float4 silu(float4 x) { return {silu(x.x), silu(x.y), silu(x.z), silu(x.w)}; }

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
__device__ inline float sum_of_squares(float4 x) { return (x.x * x.x + x.y * x.y) + (x.z * x.z + x.w * x.w); }

// Adds lanes pairwise, nearest first, across the lane bits from kFirst to kLast. Every lane gets the sum.
template <int kFirst = 1, int kLast = 16>
__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int bit = kFirst; bit <= kLast; bit *= 2) x += __shfl_xor_sync(kFullWarp, x, bit);
  return x;
}

template <int kLast = 16>
__device__ inline float warp_max(float x) {
#pragma unroll
  for (int bit = 1; bit <= kLast; bit *= 2) x = fmaxf(x, __shfl_xor_sync(kFullWarp, x, bit));
  return x;
}

// NaN if the squares have overflowed. The plain formula would give 0, and pass off a broken row as a row of zeros.
__device__ inline float inverse_rms(float square_sum, int width, float epsilon) {
  return fmaf(0, square_sum, rsqrtf(square_sum / static_cast<float>(width) + epsilon));
}

// A row's squares are first added pairwise in groups of kNormGroup columns. A whole warp then adds the groups here.
__device__ inline float inverse_rms_of_groups(const float* sums, int groups, float epsilon, int lane) {
  float sum = 0;
#pragma unroll 8
  for (int group = lane; group < groups; group += 32) sum += sums[group];
  return inverse_rms(warp_sum(sum), groups * kNormGroup, epsilon);
}

// Called by a whole warp.
__device__ inline float token_scale(const TokenScales& scales, int token, int lane) {
  if (scales.square_sums != nullptr) {
    return inverse_rms_of_groups(scales.square_sums + token * scales.groups, scales.groups, scales.epsilon, lane);
  }
  return scales.ready != nullptr ? scales.ready[token] : 1.0F;
}

__device__ inline const RowTerms* terms_at(const RowTerms* base, int place) {
  return base + int64_t{place} * (kSubmatrixAlignment / sizeof(RowTerms));
}

__device__ inline float scale_and_bias(float sum, RowTerms row, float token_scale) {
  return fmaf(sum * row.scale, token_scale, row.bias);
}

// A float as an integer that orders the same way, so that a value and an index compare as one number.
// Adding zero makes the two zeros equal.
__device__ inline uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

__device__ inline float from_ordered_bits(uint32_t bits) {
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7fffffff : ~bits);
}

}  // namespace lockstep::cuda
