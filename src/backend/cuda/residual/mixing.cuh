// The formulas of hyper-connections, which the separate and the fused kernels share.
#pragma once

#include "backend/cuda/residual/target.cuh"

namespace lockstep::cuda {

// Four columns of each of a token's streams.
struct StreamColumns {
  __device__ StreamColumns(const float* row, int column, int width) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) streams[i] = load_within(row + i * width, column, width);
  }

  __device__ float4 add_to(float4 sum, const float (&shares)[kStreams]) const {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) sum = add_scaled(sum, shares[i], streams[i]);
    return sum;
  }

  float4 streams[kStreams];
};

// Four columns of the new stream `to`.
__device__ inline float4 scattered(const float* mixing, int to, float4 branch, const StreamColumns& old) {
  float shares[kStreams];
#pragma unroll
  for (int from = 0; from < kStreams; ++from) shares[from] = mixing[(2 + from) * kStreams + to];
  return old.add_to(branch * mixing[kStreams + to], shares);
}

// Called by whole warps.
__device__ inline void store_square_run(float4 x, int column, float* runs) {
  const float squares = warp_sum<1, kSquareRun / 8>(sum_of_squares(x));
  if (column % kSquareRun == 0) runs[column / kSquareRun] = squares;
}

__device__ inline float streams_inverse_rms(const float* runs, int width, float epsilon) {
  float sum = 0;
#pragma unroll 8
  for (int run = threadIdx.x % 32; run < kStreams * width / kSquareRun; run += 32) sum += runs[run];
  return inverse_rms(warp_sum(sum), kStreams * width, epsilon);
}

// A warp's view of one token's mixing: lane i has entry i, and the lanes past the last repeat it.
class MixingLane {
 public:
  __device__ explicit MixingLane(const MixingArgs& args)
      : args_(args),
        scale_(entry < kStreams       ? args.read_scale
               : entry < 2 * kStreams ? args.write_scale
                                      : args.matrix_scale),
        base_(args.base != nullptr ? args.base[entry] : 0.0F) {}

  __device__ void set_logit(float logit, float inverse_rms) { term_ = logit * inverse_rms * scale_ + base_; }

  __device__ void get_reads(float (&reads)[kStreams]) const {
    const float mine = args_.base != nullptr ? read() : 1.0F / kStreams;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) reads[i] = __shfl_sync(kFullWarp, mine, i);
  }

  __device__ void store(int token) const {
    const float others = entry < kStreams ? read() : 2 * sigmoid(term_);
    const float weight = fast_exp(term_ - warp_max<kStreams / 2>(term_));
    const float share = balanced(weight * fast_reciprocal(warp_sum<1, kStreams / 2>(weight)) + args_.epsilon);
    if (threadIdx.x % 32 < kMixingWidth) {
      args_.rows[int64_t{token} * kMixingStride + entry] = entry < 2 * kStreams ? others : share;
    }
  }

  const int entry = min(threadIdx.x % 32, kMixingWidth - 1);

 private:
  static constexpr int kMatrixLane = 2 * kStreams;

  // A row or column of the matrix as it began, and what it has been divided by since.
  struct Line {
    // The lines that cross this one have their factors in the lanes `apart` from one another.
    __device__ void divide(float crossing_factor, int apart, float epsilon) {
      float factors[kStreams];
#pragma unroll
      for (int i = 0; i < kStreams; ++i) factors[i] = __shfl_sync(kFullWarp, crossing_factor, kMatrixLane + i * apart);
      divisor = fmaf(factors[1], entries[1], fmaf(factors[0], entries[0], epsilon * divisor)) +
                fmaf(factors[3], entries[3], factors[2] * entries[2]);
      factor = fast_reciprocal(divisor);
    }

    float entries[kStreams];
    float divisor = 1;
    float factor = 1;
  };

  __device__ float read() const { return sigmoid(term_) + args_.epsilon; }

  // Sinkhorn's rounds are one dependency chain. Iterating on the divisors alone halves its shuffles.
  __device__ float balanced(float share) const {
    Line row;
    Line column;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      row.entries[i] = __shfl_sync(kFullWarp, share, i, kStreams);
      column.entries[i] = __shfl_sync(kFullWarp, share, kMatrixLane + i * kStreams + entry % kStreams);
    }
    if (args_.rounds > 0) column.divide(row.factor, kStreams, args_.epsilon);
#pragma unroll 4
    for (int round = 1; round < args_.rounds; ++round) {
      row.divide(column.factor, 1, args_.epsilon);
      column.divide(row.factor, kStreams, args_.epsilon);
    }
    return share * row.factor * column.factor;
  }

  const MixingArgs& args_;
  const float scale_;
  const float base_;
  float term_ = 0;
};

}  // namespace lockstep::cuda
