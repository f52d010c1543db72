// One value head's state as it moves from chunk to chunk, and what becomes of its outputs.
#pragma once

#include "backend/cuda/kernels/delta_chunk.cuh"

namespace lockstep::cuda {

inline constexpr int kStateFragments = kDeltaHeadSize / 8;
inline constexpr int kOutputStride = kDeltaHeadSize + 4;

// One chunk's outputs are written while the next one's are made.
using ChunkOutputs = float[2][kDeltaChunk][kOutputStride];

// Sums for 16 value columns and 16 tokens.
using TokenSums = float[2][4];

__device__ inline void to_operand(const TokenSums& sums, uint32_t (&operand)[4]) {
#pragma unroll
  for (int r = 0; r < 4; ++r) operand[r] = pack_f16(sums[r / 2][r % 2 * 2], sums[r / 2][r % 2 * 2 + 1]);
}

// Each of a block's first eight warps keeps 16 value columns, transposed, in tensor-core fragments.
class DeltaState {
 public:
  __device__ DeltaState(const DeltaHead& head, ChunkOutputs& outputs) : head_(head), run_(head.run), outputs_(outputs) {
    const bool paced = head.args.beside_chain && run_.old_boundary > 0;
    if (paced && threadIdx.x == 0) prefetch_to_l2(head.state(), kDeltaStateBytes);
#pragma unroll
    for (int f = 0; f < kStateFragments; ++f) {
      // All loads at once would overfill L1, and hold up the shared-memory loads of the chain's block.
      if (paced && f > 0 && f % 2 == 0) __syncthreads_or(state_[f - 1][0] > 0);
      const float4 four = run_.old_boundary > 0 ? __ldcs(stored_state(f)) : float4{};
      state_[f][0] = four.x;
      state_[f][1] = four.y;
      state_[f][2] = four.z;
      state_[f][3] = four.w;
    }
  }

  __device__ void advance(const PreparedChunk& chunk, int position) {
    TokenSums recalled = {};
    TokenSums outputs = {};
#pragma unroll
    for (int step = 0; step < kDeltaHeadSize / 16; ++step) {
      uint32_t state[4];
      to_operand(reinterpret_cast<const TokenSums&>(state_[2 * step]), state);
      multiply(recalled, state, &chunk.heads[1][0][16 * step], kHeadStride);
      multiply(outputs, state, &chunk.heads[0][0][16 * step], kHeadStride);
    }
    uint32_t operand[4];
    load_matrices_transposed(operand,
                             shared_address(&chunk.heads[2][0][16 * warp_] + tile_lane_offset(lane_, kHeadStride)));
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      const float2 values = unpack_f16(operand[entry / 2]);
      const float decay = of_token(chunk.decay_from_start, entry);
      float& sum = recalled[entry / 4][entry % 4];
      sum = fmaf(-decay, sum, entry % 2 == 0 ? values.x : values.y);
      outputs[entry / 4][entry % 4] *= decay;
    }
    to_operand(recalled, operand);
    TokenSums updates = {};
    multiply(updates, operand, chunk.solve[0], kChunkStride);
    to_operand(updates, operand);
    multiply(outputs, operand, chunk.mix[0], kChunkStride);
    if (position + kDeltaChunk <= run_.end) update_state(chunk, updates);
    auto& staged = outputs_[position / kDeltaChunk % 2];
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      staged[entry / 4 * 8 + lane_ % 4 * 2 + entry % 2][16 * warp_ + lane_ / 4 + entry / 2 % 2 * 8] =
          outputs[entry / 4][entry % 4];
    }
    if (position + kDeltaChunk != run_.new_boundary) return;
#pragma unroll
    for (int f = 0; f < kStateFragments; ++f)
      *stored_state(f) = {state_[f][0], state_[f][1], state_[f][2], state_[f][3]};
  }

 private:
  __device__ float4* stored_state(int fragment) const {
    return reinterpret_cast<float4*>(head_.state()) + fragment * kDeltaThreads + threadIdx.x;
  }

  // sums += operand * matrix^T, for 16 rows of `matrix`.
  __device__ void multiply(TokenSums& sums, const uint32_t (&operand)[4], const uint16_t* matrix, int stride) const {
    uint32_t rows[4];
    load_matrices(rows, shared_address(matrix + tile_lane_offset(lane_, stride)));
    mma_f16(sums[0], operand, rows[0], rows[1]);
    mma_f16(sums[1], operand, rows[2], rows[3]);
  }

  __device__ float of_token(const float* values, int entry) const {
    return values[entry / 4 * 8 + lane_ % 4 * 2 + entry % 2];
  }

  __device__ void update_state(const PreparedChunk& chunk, TokenSums& updates) {
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) updates[entry / 4][entry % 4] *= of_token(chunk.decay_to_end, entry);
    uint32_t operand[4];
    to_operand(updates, operand);
    const float decay = chunk.decay_from_start[kDeltaChunk - 1];
#pragma unroll
    for (int f = 0; f < kStateFragments; f += 2) {
      uint32_t keys[4];
      load_matrices_transposed(keys, shared_address(&chunk.heads[1][lane_ % 16][8 * f + lane_ / 16 * 8]));
#pragma unroll
      for (int i = 0; i < 8; ++i) state_[f + i / 4][i % 4] *= decay;
      mma_f16(state_[f], operand, keys[0], keys[1]);
      mma_f16(state_[f + 1], operand, keys[2], keys[3]);
    }
  }

  const DeltaHead& head_;
  const DeltaRun& run_;
  ChunkOutputs& outputs_;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
  float state_[kStateFragments][4];
};

// The work of eight warps.
class DeltaOutputs {
 public:
  struct Gates {
    uint2 token[2];
  };

  __device__ DeltaOutputs(const DeltaHead& head, const ChunkOutputs& outputs)
      : head_(head), outputs_(outputs), norm_weight_(load_four(head.args.output_norm.weight + 4 * lane_)) {}

  __device__ bool is_fresh(int position) const { return position >= head_.run.position && position < head_.run.end; }

  __device__ Gates load_gates(int first_position) const {
    Gates gates = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = first_position + 2 * warp_ + i;
      if (is_fresh(position)) gates.token[i] = reinterpret_cast<const uint2*>(head_.gate(position))[lane_];
    }
    return gates;
  }

  // A warp normalises and gates two tokens.
  __device__ void write(int first_position, const Gates& gates) const {
    constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(128)
    const DeltaArgs& args = head_.args;
    const auto& staged = outputs_[first_position / kDeltaChunk % 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int position = first_position + 2 * warp_ + i;
      const float4 x = load_four(&staged[2 * warp_ + i][4 * lane_]) * kQueryScale;
      const float scale = inverse_rms(warp_sum(sum_of_squares(x)), kDeltaHeadSize, args.output_norm.epsilon);
      if (!is_fresh(position)) continue;
      Bf16* out = args.out + int64_t{head_.run.first_row + position - head_.run.position} * args.out_stride;
      store_four(out + head_.head * kDeltaHeadSize + 4 * lane_, x * scale * norm_weight_ * silu(widen(gates.token[i])));
    }
  }

 private:
  const DeltaHead& head_;
  const ChunkOutputs& outputs_;
  const int warp_ = threadIdx.x % kDeltaThreads / 32;
  const int lane_ = threadIdx.x % 32;
  const float4 norm_weight_;
};

}  // namespace lockstep::cuda
