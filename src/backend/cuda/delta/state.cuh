// A value head's recurrent state in registers, the steps that advance it by a chunk, and the output norm and gate.
#pragma once

#include "backend/cuda/delta/decays.cuh"

namespace lockstep::cuda {

__device__ inline void to_operand(const TileSums& sums, uint32_t (&operand)[4]) {
#pragma unroll
  for (int r = 0; r < 4; ++r) operand[r] = pack_f16(sums[r / 2][r % 2 * 2], sums[r / 2][r % 2 * 2 + 1]);
}

// Transposed: rows are 16 value columns, and columns are the chunk's tokens.
struct ChunkSums {
  TileSums updates = {};
  TileSums outputs = {};
};

// The FP16 outputs of eight tokens, as lanes hold them: [pair of tokens][8 * tile + lane / 4].
using StagedOutputs = uint2[4][8 * kHeadTiles + 4];
inline constexpr int kStagedBytes = 8 * kDeltaHeadSize * 2;

__device__ inline uint2* staged_place(StagedOutputs& staged, int tile) {
  return &staged[threadIdx.x % 4][8 * tile + threadIdx.x % 32 / 4];
}

// A warp keeps S^T for 16 value columns in FP32 accumulators. The slot stores those registers as they are.
template <bool kPerChannel>
class DeltaState {
 public:
  using Chunk = PreparedChunk<kPerChannel>;

  __device__ DeltaState(const DeltaHead<kPerChannel>& head, int tile) : head_(head), tile_(tile) {
    const bool is_stored = head.run.old_boundary > 0;
#pragma unroll
    for (int f = 0; f < 2 * kHeadTiles; ++f) {
      const float4 four = is_stored ? __ldcs(stored(f)) : float4{};
      float(&values)[4] = state_[f / 2][f % 2];
      values[0] = four.x;
      values[1] = four.y;
      values[2] = four.z;
      values[3] = four.w;
    }
  }

  // V - K S and Q S, which need neither triangular matrix.
  __device__ ChunkSums recall(const Chunk& chunk) const {
    ChunkSums sums;
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      uint32_t state[4];
      uint32_t rows[4];
      to_operand(state_[tile], state);
      load_tile(rows, chunk.heads[1], tile);
      multiply_tiles(sums.updates, state, rows);
      load_tile(rows, chunk.heads[0], tile);
      multiply_tiles(sums.outputs, state, rows);
    }
    uint32_t values[4];
    load_matrices_transposed(values,
                             shared_address(&chunk.heads[2][0][16 * tile_] + tile_lane_offset(lane_, kHeadStride)));
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      float decay = 1;
      if constexpr (!kPerChannel) decay = of_token(chunk.decays.from_start, entry);
      const float2 pair = unpack_f16(values[entry / 2]);
      float& sum = sums.updates[entry / 4][entry % 4];
      sum = fmaf(-decay, sum, entry % 2 == 0 ? pair.x : pair.y);
      sums.outputs[entry / 4][entry % 4] *= decay;
    }
    return sums;
  }

  // Turns those into U and O. `outputs` gets O in FP16, for the first and the last eight tokens.
  __device__ void solve(const Chunk& chunk, ChunkSums& sums, uint2 (&outputs)[2]) const {
    uint32_t operand[4];
    to_operand(sums.updates, operand);
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) sums.updates[entry / 4][entry % 4] = 0;
    add_triangle(sums.updates, operand, chunk.solve[lane_]);
    to_operand(sums.updates, operand);
    add_triangle(sums.outputs, operand, chunk.mix[lane_]);
    to_operand(sums.outputs, operand);
    outputs[0] = {operand[0], operand[1]};
    outputs[1] = {operand[2], operand[3]};
  }

  // S' = D(0, n) S + [k_j D(j, n)]^T U, for a complete chunk.
  __device__ void absorb(const Chunk& chunk, TileSums& updates) {
    if constexpr (!kPerChannel) {
#pragma unroll
      for (int entry = 0; entry < 8; ++entry) updates[entry / 4][entry % 4] *= of_token(chunk.decays.to_end, entry);
    }
    uint32_t operand[4];
    to_operand(updates, operand);
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      uint32_t keys[4];
      float4 decay;
      if constexpr (kPerChannel) {
        load_matrices_transposed(keys, left_operand_address(chunk.decays.keys_to_end, 16 * tile));
        decay = chunk.decays.whole[tile][lane_ % 4];
      } else {
        load_matrices_transposed(keys, left_operand_address(chunk.heads[1], 16 * tile));
        decay.x = decay.y = decay.z = decay.w = chunk.decays.from_start[kDeltaChunk - 1];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        state_[tile][0][i] *= i % 2 == 0 ? decay.x : decay.y;
        state_[tile][1][i] *= i % 2 == 0 ? decay.z : decay.w;
      }
      multiply_tiles(state_[tile], operand, keys);
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int f = 0; f < 2 * kHeadTiles; ++f) {
      const float(&values)[4] = state_[f / 2][f % 2];
      *stored(f) = {values[0], values[1], values[2], values[3]};
    }
  }

 private:
  __device__ float4* stored(int fragment) const {
    return reinterpret_cast<float4*>(head_.state()) + (fragment * kHeadTiles + tile_) * 32 + lane_;
  }
  __device__ static void add_triangle(TileSums& sums, const uint32_t (&operand)[4], uint4 matrix) {
    multiply_tiles(sums, operand, {matrix.x, matrix.y, matrix.z, matrix.w});
  }
  __device__ float of_token(const float* values, int entry) const {
    return values[entry / 4 * 8 + lane_ % 4 * 2 + entry % 2];
  }

  const DeltaHead<kPerChannel>& head_;
  const int tile_;
  const int lane_ = threadIdx.x % 32;
  TileSums state_[kHeadTiles];
};

using PairGates = Bf16[2][kDeltaHeadSize];

// A warp normalises, gates and writes a pair of tokens. A lane has two columns of a tile, and those 8 further on.
// Tokens that are not among the step's rows, or not before `end`, are left out.
template <bool kPerChannel>
class DeltaOutputs {
 public:
  __device__ DeltaOutputs(const DeltaHead<kPerChannel>& head, const float* norm_weight)
      : head_(head), norm_weight_(norm_weight) {}

  __device__ void request_gates(PairGates& gates, int position, int end) const {
    const int lane = threadIdx.x % 32;
    if (const int at = position + lane / 16; at >= head_.run.position && at < end) {
      async_copy(shared_address(gates) + 16 * lane,
                 head_.at(head_.args.z, at) + head_.index * kDeltaHeadSize + lane % 16 * 8);
    }
  }

  __device__ void write(const uint2* staged_pair, const PairGates& gates, int position, int end) const {
    constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(128)
    const DeltaArgs& args = head_.args;
    const uint4 pairs = reinterpret_cast<const uint4*>(staged_pair)[threadIdx.x % 32];
    const float2 sums[4] = {unpack_f16(pairs.x), unpack_f16(pairs.z), unpack_f16(pairs.y), unpack_f16(pairs.w)};
    const float4 tokens[2] = {{sums[0].x, sums[1].x, sums[2].x, sums[3].x},
                              {sums[0].y, sums[1].y, sums[2].y, sums[3].y}};
    const auto* weights = reinterpret_cast<const float2*>(norm_weight_ + column_);
    const float4 weight{weights[0].x, weights[0].y, weights[4].x, weights[4].y};
    uint2 results[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 x = tokens[i] * kQueryScale;
      const float scale = inverse_rms(warp_sum(sum_of_squares(x)), kDeltaHeadSize, args.output_norm.epsilon);
      const auto* z = reinterpret_cast<const uint32_t*>(&gates[i][column_]);
      results[i] = narrow(x * weight * activated(widen(uint2{z[0], z[4]})) * scale);
      // Otherwise the compiler moves each token's work under its own branch, and their latencies add up.
      asm volatile("" : "+r"(results[i].x), "+r"(results[i].y));
    }
    Bf16* out = args.out + head_.row(position) * args.out_stride + head_.index * kDeltaHeadSize + column_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (position + i < head_.run.position || position + i >= end) continue;
      *reinterpret_cast<uint32_t*>(out + i * args.out_stride) = results[i].x;
      *reinterpret_cast<uint32_t*>(out + i * args.out_stride + 8) = results[i].y;
    }
  }

 private:
  __device__ static float4 activated(float4 z) {
    return kPerChannel ? float4{sigmoid(z.x), sigmoid(z.y), sigmoid(z.z), sigmoid(z.w)} : silu(z);
  }

  const DeltaHead<kPerChannel>& head_;
  const float* norm_weight_;
  const int column_ = threadIdx.x % 32 / 4 * 16 + threadIdx.x % 4 * 2;
};

}  // namespace lockstep::cuda
