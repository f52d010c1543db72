// GEMM epilogues that work from registers: scale, bias, gating and the store.
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// Stores a 16 x 8 accumulator fragment, of which lane 4 g + t has weight rows g and g + 8 of tokens 2 t and 2 t + 1.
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

// Adds the split-K planes of four outputs, first to last, and applies their scales and biases.
__device__ inline float4 reduce_four(const Partials& partials, int token, int column) {
  const float* first = partials.sums + int64_t{token} * partials.stride + column;
  const float4 low = load_four(&partials.row_terms[column].scale);
  const float4 high = load_four(&partials.row_terms[column + 2].scale);
  const float scale = partials.token_scales != nullptr ? partials.token_scales[token] : 1.0F;
  float4 planes[kMaxKParts];
#pragma unroll
  for (int plane = 0; plane < kMaxKParts; ++plane) {
    if (plane < partials.planes) planes[plane] = load_four(first + int64_t{plane} * partials.tokens * partials.stride);
  }
  float4 sum = planes[0];
#pragma unroll
  for (int plane = 1; plane < kMaxKParts; ++plane) {
    if (plane < partials.planes) sum = sum + planes[plane];
  }
  return {scale_and_bias(sum.x, {low.x, low.y}, scale), scale_and_bias(sum.y, {low.z, low.w}, scale),
          scale_and_bias(sum.z, {high.x, high.y}, scale), scale_and_bias(sum.w, {high.z, high.w}, scale)};
}

}  // namespace lockstep::cuda
