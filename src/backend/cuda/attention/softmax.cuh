// The arithmetic that every GQA kernel shares, and so attention's order of summation:
//   1. A score is one run of k16 MMA steps over the head, first to last.
//   2. Within a KV split, blocks of 64 keys enter an online softmax in order. Weights are rounded to BF16.
//   3. KV splits are merged first to last by merge_split.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// Finite, so that a row with no keys yet needs no special case.
inline constexpr float kNoScore = -1e30F;

// A row's softmax base moves only when a score exceeds it by this much (in log2), so accumulators are seldom rescaled.
inline constexpr float kHeadroom = 6;

// Every kernel merges with this one formula. With the split as the multiplied operand, it merges in its own registers.
__device__ inline float merge_split(float total, float total_factor, float split, float split_factor) {
  return fmaf(split, split_factor, total * total_factor);
}

// The factors that bring the running total and a later KV split to a common softmax base. Updates the total's base.
struct SplitMerge {
  float total_factor;
  float split_factor;

  __device__ SplitMerge(float& total_max, float split_max) {
    const float largest = fmaxf(total_max, split_max);
    total_factor = fast_exp2(total_max - largest);
    split_factor = fast_exp2(split_max - largest);
    total_max = largest;
  }
  __device__ float operator()(float total, float split) const {
    return merge_split(total, total_factor, split, split_factor);
  }
};

__device__ inline uint32_t finish_pair(float2 weighted, float weight_sum, bool gated, uint32_t gates) {
  const float scale = fast_reciprocal(weight_sum);
  const float2 mean = {weighted.x * scale, weighted.y * scale};
  if (!gated) return pack_bf16(mean.x, mean.y);
  return pack_bf16(mean.x * sigmoid(low_bf16(gates)), mean.y * sigmoid(high_bf16(gates)));
}

// The online softmax of 16 rows, in MMA accumulator layout: lane 4 g + t has rows g and g + 8, and columns 2 t and 2 t
// + 1 of each fragment of eight.
template <int kFragments>
struct AttentionSums {
  float largest[2];     // the base of the weights: within kHeadroom of the largest score
  float weight_sum[2];  // over this thread's keys only, until end_split
  float weighted[kFragments][4];

  __device__ void clear() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = kNoScore;
      weight_sum[half] = 0;
    }
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) weighted[i / 4][i % 4] = 0;
  }

  // Turns a block's scores into softmax weights, laid out as the A operand of the MMA with V. `scale` includes log2(e).
  __device__ void weigh(float (&scores)[8][4], float scale, uint32_t (&weights)[4][4], bool has_lower_rows = true) {
    float factors[2] = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && !has_lower_rows) break;
      float maxima[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) maxima[j] = fmaxf(scores[j][2 * half], scores[j][2 * half + 1]);
#pragma unroll
      for (int j = 7; j > 0; --j) maxima[(j - 1) / 2] = fmaxf(maxima[(j - 1) / 2], maxima[j]);
      const float block_max = warp_max<2>(maxima[0]) * scale;
      const float base = block_max > largest[half] + kHeadroom ? block_max : largest[half];
      // Sums that are still empty need no scaling.
      factors[half] = largest[half] == kNoScore ? 1 : fast_exp2(largest[half] - base);
      largest[half] = base;
      float block_sum = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float2 pair = {fast_exp2(fmaf(scores[j][2 * half], scale, -base)),
                             fast_exp2(fmaf(scores[j][2 * half + 1], scale, -base))};
        block_sum += pair.x + pair.y;
        weights[j / 2][j % 2 * 2 + half] = pack_bf16(pair.x, pair.y);
      }
      weight_sum[half] = fmaf(weight_sum[half], factors[half], block_sum);
    }
    if (kFragments > 8 && __all_sync(kFullWarp, factors[0] == 1.0F && factors[1] == 1.0F)) return;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) weighted[i / 4][i % 4] *= factors[i % 4 / 2];
  }

  __device__ void end_split() {
#pragma unroll
    for (float& sum : weight_sum) sum = warp_sum<1, 2>(sum);
  }
};

// The running merge of a tile's earlier KV splits. With kInMemory, an index that the compiler cannot see through forces
// the totals into local memory, which frees their registers for the main loop.
template <int kFragments, bool kInMemory>
class AttentionTotals {
 public:
  // The array is outside the object, so that nothing else follows it to local memory.
  __device__ explicit AttentionTotals(float4 (&weighted)[kFragments]) : weighted_(weighted) {
    if constexpr (kInMemory) asm volatile("mov.b32 %0, 0;" : "=r"(unknown_zero_));
  }

  // Leaves the total so far in `sums`.
  __device__ void merge_into(AttentionSums<kFragments>& sums) {
    const SplitMerge upper(largest_[0], sums.largest[0]);
    const SplitMerge lower(largest_[1], sums.largest[1]);
    sums.largest[0] = largest_[0];
    sums.largest[1] = largest_[1];
    sums.weight_sum[0] = upper(weight_sum_[0], sums.weight_sum[0]);
    sums.weight_sum[1] = lower(weight_sum_[1], sums.weight_sum[1]);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float4 total = weighted_[f + unknown_zero_];
      float(&four)[4] = sums.weighted[f];
      four[0] = upper(total.x, four[0]);
      four[1] = upper(total.y, four[1]);
      four[2] = lower(total.z, four[2]);
      four[3] = lower(total.w, four[3]);
    }
  }

  __device__ void keep(const AttentionSums<kFragments>& sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest_[half] = sums.largest[half];
      weight_sum_[half] = sums.weight_sum[half];
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float(&four)[4] = sums.weighted[f];
      weighted_[f + unknown_zero_] = {four[0], four[1], four[2], four[3]};
    }
  }

 private:
  float4 (&weighted_)[kFragments];
  float largest_[2];
  float weight_sum_[2];
  int unknown_zero_ = 0;
};

}  // namespace lockstep::cuda
