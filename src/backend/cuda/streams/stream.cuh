// One stream of one token in a block's registers. A sum runs through a thread's pieces, then pairwise over the lanes,
// and then over the warps. The size of the block follows from the width alone.
#pragma once

#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/streams/arguments.h"

namespace lockstep::cuda {

// Called by the whole block. Every thread gets the sum.
__device__ inline float block_sum(float own) {
  __shared__ float warp_sums[kMostStreamThreads / 32];
  own = warp_sum(own);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warp_sums[threadIdx.x % 32] : 0);
}

struct StreamPieces {
  float4 pieces[kStreamPieces];  // zero beyond the width

  __device__ static int column(int piece) { return 4 * (piece * blockDim.x + threadIdx.x); }

  // `four(piece)` gives each one.
  template <class Four>
  __device__ static StreamPieces of(int width, Four four) {
    StreamPieces stream;
#pragma unroll
    for (int i = 0; i < kStreamPieces; ++i) stream.pieces[i] = column(i) < width ? four(i) : float4{};
    return stream;
  }
  template <class Value>
  __device__ static StreamPieces load(const Value* from, int width) {
    return of(width, [=](int i) { return load_four(from + column(i)); });
  }

  __device__ float4 operator[](int piece) const { return pieces[piece]; }

  __device__ StreamPieces normed(const StreamPieces& weights, int width, float epsilon) const {
    float squares = 0;
#pragma unroll
    for (const float4 piece : pieces) squares += sum_of_squares(piece);
    const float scale = inverse_rms(block_sum(squares), width, epsilon);
    return of(width, [&](int i) { return pieces[i] * scale * weights[i]; });
  }

  __device__ void store(Bf16* to, int width) const {
#pragma unroll
    for (int i = 0; i < kStreamPieces; ++i) {
      if (column(i) < width) store_four(to + column(i), pieces[i]);
    }
  }
  __device__ void store(float* to, int width) const {
#pragma unroll
    for (int i = 0; i < kStreamPieces; ++i) {
      if (column(i) < width) *reinterpret_cast<float4*>(to + column(i)) = pieces[i];
    }
  }
};

// Where the block's stream begins among rows of all streams.
__device__ inline int64_t stream_start(int width) { return (int64_t{blockIdx.x} * kStreams + blockIdx.y) * width; }

__device__ inline StreamPieces stream_weights(NormArgs norm, int width) {
  return StreamPieces::load(norm.weight + blockIdx.y * width, width);
}

__device__ inline void store_stream(const StreamTarget& target, const StreamPieces& stream,
                                    const StreamPieces& weights) {
  const int64_t start = stream_start(target.width);
  stream.store(target.streams + start, target.width);
  stream.normed(weights, target.width, target.norm.epsilon).store(target.normed + start, target.width);
}

}  // namespace lockstep::cuda
