// Finished sums, written straight from the registers.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// A thread's four sums of a fragment are rows g and g + 8 of tokens 2t and 2t + 1.
__device__ inline void write_fragment(const GemmTask& args, float4 sums, const RowTerms (&terms)[2], int row_tile,
                                      int first_token, int end_token, const float* token_scales) {
  const int lane = threadIdx.x % 32;
  const bool gated = args.epilogue == Epilogue::kGated;
#pragma unroll
  for (int next = 0; next < 2; ++next) {
    const int token = first_token + lane % 4 * 2 + next;
    if (token >= end_token) continue;
    const float scale = token_scales[lane % 4 * 2 + next];
    float values[2] = {scale_and_bias(next == 0 ? sums.x : sums.y, terms[0], scale),
                       scale_and_bias(next == 0 ? sums.z : sums.w, terms[1], scale)};
    if (gated) values[0] = apply_gate(values[0], values[1], args.gate);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = row_tile * (gated ? 8 : kTileRows) + 8 * half + lane / 4;
      if (column >= args.outputs || (gated && half == 1)) continue;
      const int64_t at = int64_t{token} * args.out_stride + column;
      if (args.epilogue == Epilogue::kFloat) {
        static_cast<float*>(args.out)[at] = values[half];
      } else {
        static_cast<Bf16*>(args.out)[at] = round_to_bf16(values[half]);
      }
    }
  }
}

}  // namespace lockstep::cuda
