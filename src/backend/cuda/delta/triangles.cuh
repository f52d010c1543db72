// A chunk's two triangular matrices, each made by one warp from the decayed products of its tokens.
#pragma once

#include "backend/cuda/delta/chunk.cuh"

namespace lockstep::cuda {

// Two 8x8 matrices of FP16 values; lane l has row l / 4 and two columns from 2 * (l % 4).
struct BlockPair {
  uint32_t first;
  uint32_t second;
};

__device__ inline BlockPair transposed(BlockPair pair) {
  return {transposed_matrix(pair.first), transposed_matrix(pair.second)};
}

// left * right^T for both matrices at once.
__device__ inline BlockPair multiply_pairs(BlockPair left, BlockPair right) {
  float sums[4] = {};
  mma_f16(sums, {left.first, 0, 0, left.second}, right.first, right.second);
  return {pack_f16(sums[0], sums[1]), pack_f16(sums[2], sums[3])};
}

__device__ inline uint4 mix_matrix(const TileSums& products) {
  const int row = threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2;
  const auto lower = [&](float left, float right) {
    return pack_f16(column <= row ? left : 0, column < row ? right : 0);
  };
  return {lower(products[0][0], products[0][1]), 0, pack_f16(products[0][2], products[0][3]),
          lower(products[1][2], products[1][3])};
}

// The inverse grows from blocks of 2 to the whole: that of [A 0; L B] has -B^-1 L A^-1 in its corner.
// Unlike a power series in L, this never meets a value larger than those of the result.
__device__ inline uint4 solve_matrix(const TileSums& products, const float (&betas)[kDeltaChunk]) {
  const int row = threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2;
  const float2 early = *reinterpret_cast<const float2*>(&betas[column]);
  const float2 late = *reinterpret_cast<const float2*>(&betas[8 + column]);
  const auto negated = [](float left, float right, float2 beta) { return pack_f16(left * -beta.x, right * -beta.y); };
  // These hold -L^T above their diagonals.
  const BlockPair upper{negated(products[0][0], products[0][1], early), negated(products[1][2], products[1][3], late)};
  const uint32_t upper_corner = negated(products[1][0], products[1][1], late);

  const auto of_two = [&](uint32_t pair) {
    constexpr uint32_t kOne = 0x3c00;
    return row == column ? (pair & 0xffff0000) | kOne : row == column + 1 ? kOne << 16 : 0;
  };
  BlockPair inverse_transposed{of_two(upper.first), of_two(upper.second)};
  BlockPair inverse = transposed(inverse_transposed);
#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const bool is_across = (row ^ column) / size == 1;
    const BlockPair across = is_across && row < column ? upper : BlockPair{};
    const BlockPair corners = multiply_pairs(multiply_pairs(inverse, across), inverse_transposed);
    if (is_across && row > column) inverse = corners;
    inverse_transposed = transposed(inverse);
  }
  const uint32_t corner =
      multiply_pairs(multiply_pairs({inverse.second, 0}, {upper_corner, 0}), {inverse_transposed.first, 0}).first;
  const auto scaled = [](uint32_t pair, float2 beta) {
    const float2 values = unpack_f16(pair);
    return pack_f16(values.x * beta.x, values.y * beta.y);
  };
  return {scaled(inverse.first, early), 0, scaled(corner, early), scaled(inverse.second, late)};
}

}  // namespace lockstep::cuda
