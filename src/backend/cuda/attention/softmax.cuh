// The arithmetic that every GQA kernel shares, and so attention's order of summation:
//   1. A score is one run of k16 MMA steps over the head, first to last.
//   2. Each block of 64 keys becomes weights on its own, relative to its own softmax base. They are rounded to BF16.
//   3. Within a KV split, the blocks' weighted values are added in order, in k16 MMA steps, at the largest base so far.
//   4. KV splits are merged first to last by merge_split.
//   5. A sink's weight is added last.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// Finite, so that a row with no keys yet needs no special case.
inline constexpr float kNoScore = -1e30F;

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

// The sum of a row's weights, which are relative to the softmax base `largest`, with that of its head's sink.
__device__ inline float with_sink(float weight_sum, float largest, float sink) {
  return weight_sum + fast_exp2(fmaf(sink, kLog2E, -largest));
}

// A head without a sink has one that weighs nothing.
__device__ inline float sink_of(const float* sinks, int head) { return sinks != nullptr ? sinks[head] : -INFINITY; }

__device__ inline uint32_t finish_pair(float2 weighted, float weight_sum, bool gated, uint32_t gates) {
  const float scale = fast_reciprocal(weight_sum);
  const float2 mean = {weighted.x * scale, weighted.y * scale};
  if (!gated) return pack_bf16(mean.x, mean.y);
  return pack_bf16(mean.x * sigmoid(low_bf16(gates)), mean.y * sigmoid(high_bf16(gates)));
}

// A block's softmax base is the multiple of 64 nearest to its largest score, in log2. BF16 and FP32 have the range for
// that. Nearly all blocks of a row then share one base, and moving between two bases multiplies by a power of two.
__device__ inline float softmax_base(float largest_score) {
  constexpr float kRounder = 0x1.8p29F;
  return fmaxf(largest_score + kRounder - kRounder, kNoScore);
}

// The softmax of 16 rows over one block of keys, in MMA layout: lane 4 g + t has rows g and g + 8, and columns 2 t and
// 2 t + 1 of each fragment of eight.
struct BlockWeights {
  float base[2];
  float sum[2];            // over this thread's keys only
  uint32_t weights[4][4];  // the A operand of the MMA with V

  // Leaves the unrounded weights in `scores`. `scale` includes log2(e).
  __device__ void exponentiate(float (&scores)[8][4], float scale, bool has_lower_rows = true) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      base[half] = kNoScore;
      sum[half] = 0;
      if (half == 1 && !has_lower_rows) {
#pragma unroll
        for (int i = 0; i < 16; ++i) scores[i / 2][2 + i % 2] = 0;
        break;
      }
      float maxima[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) maxima[j] = fmaxf(scores[j][2 * half], scores[j][2 * half + 1]);
#pragma unroll
      for (int j = 7; j > 0; --j) maxima[(j - 1) / 2] = fmaxf(maxima[(j - 1) / 2], maxima[j]);
      base[half] = softmax_base(warp_max<2>(maxima[0]) * scale);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        scores[j][2 * half] = fast_exp2(fmaf(scores[j][2 * half], scale, -base[half]));
        scores[j][2 * half + 1] = fast_exp2(fmaf(scores[j][2 * half + 1], scale, -base[half]));
        sum[half] += scores[j][2 * half] + scores[j][2 * half + 1];
      }
    }
  }

  __device__ void round(const float (&unrounded)[8][4]) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      weights[i / 4][i % 4] = pack_bf16(unrounded[i / 2][i % 2 * 2], unrounded[i / 2][i % 2 * 2 + 1]);
    }
  }

  __device__ void scale(int half, float power_of_two) {
    const uint32_t factor = pack_bf16(power_of_two, power_of_two);
    sum[half] *= power_of_two;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& pair = weights[i / 2][i % 2 * 2 + half];
      pair = multiply_bf16(pair, factor);
    }
  }
};

// Whether sums or weights at `base` can be used at the base `largest` as they are: those with no keys are all zero.
__device__ inline bool needs_no_scaling(float base, float largest) { return base == largest || base == kNoScore; }

// The online softmax of 16 rows within a KV split, in the same layout.
template <int kFragments>
struct AttentionSums {
  float largest[2];     // the largest base so far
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

  // Brings the sums and the next block to one base, and adds up its weights. What is left is the MMA with V.
  __device__ void admit(BlockWeights& block) {
    const float bases[2] = {fmaxf(largest[0], block.base[0]), fmaxf(largest[1], block.base[1])};
    bool is_level = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      is_level &= needs_no_scaling(largest[half], bases[half]) & needs_no_scaling(block.base[half], bases[half]);
    }
    // Scaling leaves a level row's bits as they are, so the vote does not tie a row to its neighbours.
    if (!__all_sync(kFullWarp, is_level)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        block.scale(half, fast_exp2(block.base[half] - bases[half]));
        const float factor = fast_exp2(largest[half] - bases[half]);
        weight_sum[half] *= factor;
#pragma unroll
        for (int i = 0; i < 2 * kFragments; ++i) weighted[i / 2][2 * half + i % 2] *= factor;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = bases[half];
      weight_sum[half] += block.sum[half];
    }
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
  __device__ explicit AttentionTotals(float4 (&totals)[kFragments + 1]) : totals_(totals) {
    if constexpr (kInMemory) asm volatile("mov.b32 %0, 0;" : "=r"(unknown_zero_));
  }

  // Leaves the total so far in `sums`.
  __device__ void merge_into(AttentionSums<kFragments>& sums) {
    float4 scalars = totals_[kFragments + unknown_zero_];
    const SplitMerge upper(scalars.x, sums.largest[0]);
    const SplitMerge lower(scalars.y, sums.largest[1]);
    sums.largest[0] = scalars.x;
    sums.largest[1] = scalars.y;
    sums.weight_sum[0] = upper(scalars.z, sums.weight_sum[0]);
    sums.weight_sum[1] = lower(scalars.w, sums.weight_sum[1]);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float4 total = totals_[f + unknown_zero_];
      float(&four)[4] = sums.weighted[f];
      four[0] = upper(total.x, four[0]);
      four[1] = upper(total.y, four[1]);
      four[2] = lower(total.z, four[2]);
      four[3] = lower(total.w, four[3]);
    }
  }

  __device__ void keep(const AttentionSums<kFragments>& sums) {
    totals_[kFragments + unknown_zero_] = {sums.largest[0], sums.largest[1], sums.weight_sum[0], sums.weight_sum[1]};
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float(&four)[4] = sums.weighted[f];
      totals_[f + unknown_zero_] = {four[0], four[1], four[2], four[3]};
    }
  }

 private:
  float4 (&totals_)[kFragments + 1];  // the weighted values, then the bases and the sums of weights
  int unknown_zero_ = 0;
};

}  // namespace lockstep::cuda
