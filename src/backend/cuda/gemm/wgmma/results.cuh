// How a warp of a wgmma GEMM writes its sums, which are 16 weight rows by a tile of tokens.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// Turns the warp's sums into [token][output] rows of BF16, swizzled as the output tensor map expects.
template <int kTokens, bool kGated>
__device__ void stage_activations(uint32_t staging, const float (&sums)[kTokens / 2], const RowTerms (&terms)[2],
                                  const float* scales, const GateCurve& gate, int warp, int lane) {
#pragma unroll
  for (int j = 0; j < kTokens / 8; j += 2) {
    uint32_t pairs[2][2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float2 scale = *reinterpret_cast<const float2*>(scales + 8 * (j + n) + lane % 4 * 2);
      float v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] = scale_and_bias(sums[4 * (j + n) + i], terms[i / 2], i % 2 ? scale.y : scale.x);
      pairs[n][0] =
          kGated ? pack_bf16(apply_gate(v[0], v[2], gate), apply_gate(v[1], v[3], gate)) : pack_bf16(v[0], v[1]);
      pairs[n][1] = pack_bf16(v[2], v[3]);
    }
    const int token = 8 * j + lane % 16;
    if constexpr (kGated) {
      store_matrices_transposed(staging + token * 64 + (warp ^ lane / 2 % 4) * 16, pairs[0][0], pairs[1][0]);
    } else {
      store_matrices_transposed(staging + token * 128 + (2 * warp ^ lane % 8) * 16, pairs[0][0], pairs[1][0]);
      store_matrices_transposed(staging + token * 128 + (2 * warp + 1 ^ lane % 8) * 16, pairs[0][1], pairs[1][1]);
    }
  }
}

// For FP32 results, and BF16 ones at an address that TMA cannot store to. `plane` is that of Epilogue::kPartials.
template <int kTokens, class Value>
__device__ void store_directly(const GemmTask& args, const float (&sums)[kTokens / 2], const RowTerms (&terms)[2],
                               const float* scales, int row_tile, int first_token, int plane) {
  const bool is_raw = args.epilogue == Epilogue::kPartials;
  const int pair = threadIdx.x % 4 * 2;
  const int row = row_tile * kTileRows + threadIdx.x % 32 / 4;
  Value* out =
      static_cast<Value*>(args.out) + (int64_t{plane} * args.tokens + first_token + pair) * args.out_stride + row;
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int token = i / 4 * 8 + i % 2;
    const int half = i / 2 % 2;
    const float value = is_raw ? sums[i] : scale_and_bias(sums[i], terms[half], scales[token + pair]);
    if (first_token + pair + token >= args.tokens || row + 8 * half >= args.outputs) continue;
    if constexpr (sizeof(Value) == sizeof(float)) {
      out[token * args.out_stride + 8 * half] = value;
    } else {
      out[token * args.out_stride + 8 * half] = round_to_bf16(value);
    }
  }
}

}  // namespace lockstep::cuda
