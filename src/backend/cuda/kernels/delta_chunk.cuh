// Prepares one head's chunk of the gated delta rule: everything that does not depend on the state.
//
// With G the running sum of log decays in the chunk, and S the state before it:
//   U = solve * (V - exp(G) K S)        solve = (I + [beta_i exp(G_i - G_j) k_i.k_j] for j < i)^-1 diag(beta)
//   O = exp(G) Q S + mix * U            mix = [exp(G_i - G_j) q_i.k_j] for j <= i
//   S' = exp(G_last) S + K^T (exp(G_last - G) U)
// Both matrices are exactly zero above the diagonal, so a row has the same bits whether or not later ones exist.
#pragma once

#include "backend/cuda/kernels/arithmetic.cuh"
#include "backend/cuda/kernels/delta_arguments.h"

namespace lockstep::cuda {

inline constexpr int kDeltaThreads = 256;
inline constexpr int kHeadStride = kDeltaHeadSize + 8;
inline constexpr int kChunkStride = kDeltaChunk + 8;
inline constexpr int kWindowRows = kConvTaps - 1 + kDeltaChunk;

// Sixteen-bit values are FP16.
struct alignas(16) PreparedChunk {
  uint16_t heads[3][kDeltaChunk][kHeadStride];  // q, k, v
  uint16_t solve[kDeltaChunk][kChunkStride];
  uint16_t mix[kDeltaChunk][kChunkStride];
  float decay_from_start[kDeltaChunk];
  float decay_to_end[kDeltaChunk];
};
static_assert(sizeof(PreparedChunk) == kDeltaRecordBytes);

struct alignas(16) ChunkWorkspace {
  Bf16 window[kWindowRows][kDeltaInputs];
  float4 taps[3][4][32];  // [part][channel % 4][channel / 4]
  float lower[kDeltaChunk][kDeltaChunk];
  float log_decay[kDeltaChunk];
  float beta[kDeltaChunk];
};

// One value head of one run: where its inputs come from.
class DeltaHead {
 public:
  static constexpr int kUnits = 3 * kDeltaHeadSize / 8;  // of 16 bytes, in q, k and v

  __device__ DeltaHead(const DeltaArgs& args, int run_index) : args(args), run(args.runs[run_index]) {
    const DeltaShape& shape = args.shape;
    key_head_ = shape.tiled_heads ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
  }

  __device__ int first_channel(int part) const {
    return (part * args.shape.key_heads + (part < 2 ? key_head_ : head)) * kDeltaHeadSize;
  }
  __device__ const Bf16* projected(int position) const {
    return args.projected + int64_t{run.first_row + position - run.position} * args.projected_stride;
  }
  __device__ const Bf16* fresh_unit(int position, int unit) const {
    return projected(position) + first_channel(unit / 16) + unit % 16 * 8;
  }
  __device__ const Bf16* gate(int position) const {
    return projected(position) + first_channel(2) + args.shape.value_heads * kDeltaHeadSize;
  }
  // a in the low half, b in the high.
  __device__ uint32_t fresh_scalars(int position) const {
    const int heads = args.shape.value_heads;
    const Bf16* a = projected(position) + 2 * (args.shape.key_heads + heads) * kDeltaHeadSize + head;
    return a[0] | uint32_t{a[heads]} << 16;
  }
  __device__ uint8_t* state() const { return args.layer + run.slot * args.slot_bytes + head * kDeltaHeadBytes; }
  __device__ Bf16* ring(int position) const {
    return reinterpret_cast<Bf16*>(state() + kDeltaStateBytes) + position % kDeltaRingRows * kDeltaInputs;
  }

  const DeltaArgs& args;
  const DeltaRun run;
  const int head = blockIdx.x;

 private:
  int key_head_;
};

// Reads only constants, so it may come before the wait for the previous kernel.
class ChunkPreparer {
 public:
  __device__ ChunkPreparer(const DeltaHead& head, ChunkWorkspace& work)
      : head_(head), work_(work), rate_(head.args.decay_rate[head.head]), bias_(head.args.decay_bias[head.head]) {}

  __device__ void load_taps() {
    for (int i = threadIdx.x; i < 3 * kDeltaHeadSize; i += kDeltaThreads) {
      const int part = i / kDeltaHeadSize;
      const int channel = i % kDeltaHeadSize;
      async_copy(shared_address(&work_.taps[part][channel % 4][channel / 4]),
                 head_.args.conv + (head_.first_channel(part) + channel) * kConvTaps);
    }
  }

  // Called by the whole block, and ends with a barrier.
  __device__ void prepare(int first_position, PreparedChunk& chunk) {
    const int live = min(head_.run.end - first_position, kDeltaChunk);
    load_window(first_position - (kConvTaps - 1), live + kConvTaps - 1);
    if (warp_ == kDeltaThreads / 32 - 1) prepare_gates(first_position, live, chunk);
    wait_for_async_copies();
    __syncthreads();
    convolve(live, chunk);
    __syncthreads();
    if (warp_ == 0) prepare_solve(chunk);
    if (warp_ == 1) prepare_mix(chunk);
    __syncthreads();
  }

 private:
  __device__ void load_window(int first_position, int rows) {
    for (int i = threadIdx.x; i < rows * DeltaHead::kUnits; i += kDeltaThreads) {
      const int row = i / DeltaHead::kUnits;
      const int unit = i % DeltaHead::kUnits;
      const int position = first_position + row;
      const Bf16* from =
          position >= head_.run.position ? head_.fresh_unit(position, unit) : head_.ring(max(position, 0)) + 8 * unit;
      async_copy(shared_address(&work_.window[row][8 * unit]), from, position >= 0);
    }
    commit_async_copies();
  }

  __device__ void prepare_gates(int first_position, int live, PreparedChunk& chunk) {
    const int position = first_position + lane_;
    float log_decay = 0;
    float beta = 0;
    if (lane_ < live) {
      const uint32_t scalars = position >= head_.run.position
                                   ? head_.fresh_scalars(position)
                                   : *reinterpret_cast<const uint32_t*>(head_.ring(position) + 3 * kDeltaHeadSize);
      const float x = low_bf16(scalars) + bias_;
      // A floor keeps differences of sums precise, and exp(-60) is as good as nothing.
      log_decay = fmaxf(rate_ * (fmaxf(x, 0) + log1pf(fast_exp(-fabsf(x)))), -60.0F);
      beta = sigmoid(high_bf16(scalars));
    }
#pragma unroll
    for (int distance = 1; distance < kDeltaChunk; distance *= 2) {
      const float earlier = __shfl_up_sync(kFullWarp, log_decay, distance);
      if (lane_ >= distance) log_decay += earlier;
    }
    const float last = __shfl_sync(kFullWarp, log_decay, kDeltaChunk - 1);
    if (lane_ >= kDeltaChunk) return;
    work_.log_decay[lane_] = log_decay;
    work_.beta[lane_] = beta;
    chunk.decay_from_start[lane_] = fast_exp(log_decay);
    chunk.decay_to_end[lane_] = fast_exp(last - log_decay);
  }

  // A warp takes two tokens. Rows past the run's end come out as zeros, whatever the window holds there.
  __device__ void convolve(int live, PreparedChunk& chunk) {
#pragma unroll
    for (int part = 0; part < 3; ++part) {
      float4 inputs[kConvTaps + 1];
#pragma unroll
      for (int i = 0; i <= kConvTaps; ++i) {
        inputs[i] = load_four(&work_.window[2 * warp_ + i][part * kDeltaHeadSize + 4 * lane_]);
      }
      const auto channel = [&](int index, int token, float float4::*member) {
        const float4 taps = work_.taps[part][index][lane_];
        const float older = fmaf(taps.y, inputs[token + 1].*member, taps.x * (inputs[token].*member));
        return fmaf(taps.w, inputs[token + 3].*member, fmaf(taps.z, inputs[token + 2].*member, older));
      };
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        float4 x = silu(float4{channel(0, token, &float4::x), channel(1, token, &float4::y),
                               channel(2, token, &float4::z), channel(3, token, &float4::w)});
        if (part < 2) x = x * rsqrtf(warp_sum(sum_of_squares(x)) + 1e-6F);
        *reinterpret_cast<uint2*>(&chunk.heads[part][2 * warp_ + token][4 * lane_]) =
            2 * warp_ + token < live ? uint2{pack_f16(x.x, x.y), pack_f16(x.z, x.w)} : uint2{};
      }
    }
  }

  // Calls `use(i, j, exp(G_i - G_j) * left_i.k_j)` for this lane's entries, of which only j <= i mean anything.
  template <class Use>
  __device__ void decayed_products(const PreparedChunk& chunk, int left_part, Use use) const {
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kDeltaHeadSize / 16; ++step) {
      uint32_t left[4];
      uint32_t keys[4];
      load_matrices(left, shared_address(&chunk.heads[left_part][lane_ % 16][16 * step + lane_ / 16 * 8]));
      load_matrices(keys, shared_address(&chunk.heads[1][0][16 * step] + tile_lane_offset(lane_, kHeadStride)));
      mma_f16(sums[0], left, keys[0], keys[1]);
      mma_f16(sums[1], left, keys[2], keys[3]);
    }
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      const int i = lane_ / 4 + entry / 2 % 2 * 8;
      const int j = entry / 4 * 8 + lane_ % 4 * 2 + entry % 2;
      use(i, j, sums[entry / 4][entry % 4] * fast_exp(work_.log_decay[i] - work_.log_decay[j]));
    }
  }

  __device__ void prepare_mix(PreparedChunk& chunk) const {
    decayed_products(chunk, 0,
                     [&](int i, int j, float product) { chunk.mix[i][j] = j <= i ? pack_f16(product, 0) : 0; });
  }

  // Forward substitution in FP32, a lane for each column.
  __device__ void prepare_solve(PreparedChunk& chunk) {
    decayed_products(chunk, 1, [&](int i, int j, float product) { work_.lower[i][j] = product * work_.beta[i]; });
    __syncwarp();
    if (lane_ >= kDeltaChunk) return;
    float column[kDeltaChunk];
#pragma unroll
    for (int i = 0; i < kDeltaChunk; ++i) {
      column[i] = i == lane_ ? work_.beta[lane_] : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) column[i] = fmaf(-work_.lower[i][j], column[j], column[i]);
    }
#pragma unroll
    for (int i = 0; i < kDeltaChunk; ++i) chunk.solve[i][lane_] = i >= lane_ ? pack_f16(column[i], 0) : 0;
  }

  const DeltaHead& head_;
  ChunkWorkspace& work_;
  const float rate_;
  const float bias_;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
};

}  // namespace lockstep::cuda
