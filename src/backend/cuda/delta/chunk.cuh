// The chunked (WY) form of the gated delta rule. To prepare a chunk is to compute all that needs no state.
//
// Let D(j, i) be the product of the decays of the tokens after j, up to and including i: a number, or for KDA a
// diagonal matrix over the key channels. With S the state before the chunk, which begins at token 1 and ends at n:
//   U  = solve * (V - [k_i D(0, i)] S)       solve = (I + [beta_i k_i D(j, i) k_j] for j < i)^-1 diag(beta)
//   O  = [q_i D(0, i)] S + mix * U           mix = [q_i D(j, i) k_j] for j <= i
//   S' = D(0, n) S + [k_j D(j, n)]^T U
// Decays are multiplied and never divided, so a steep one cannot overflow. Both matrices are exactly zero above the
// diagonal, so a token has the same bits whether or not later ones exist. `lockstep check` has this algebra in FP32.
#pragma once

#include <type_traits>

#include "backend/cuda/delta/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

inline constexpr int kDeltaThreads = 256;
inline constexpr int kDeltaWarps = kDeltaThreads / 32;
inline constexpr int kHeadTiles = kDeltaHeadSize / 16;
inline constexpr int kHeadStride = kDeltaHeadSize + 8;

// In FP16, as are all MMA operands of the delta rule. The padding avoids bank conflicts.
using HeadRows = uint16_t[kDeltaChunk][kHeadStride];

// A 16x16 matrix in MMA accumulators, indexed [column / 8][2 * (row / 8) + column % 2]. Lane 4 g + t has rows g and g +
// 8, and columns 2 t and 2 t + 1 of each half.
using TileSums = float[2][4];

struct HeadDecays {
  float from_start[kDeltaChunk];
  float to_end[kDeltaChunk];
};

// For KDA. The chunk's q and k are then stored already multiplied by D(0, i).
struct ChannelDecays {
  HeadRows keys_to_end;
  float4 whole[kHeadTiles][4];  // D(0, n), for the columns of a tile that lane l has at [l % 4]
};

template <bool kPerChannel>
struct alignas(16) PreparedChunk {
  HeadRows heads[3];  // q, k, v
  std::conditional_t<kPerChannel, ChannelDecays, HeadDecays> decays;
  // By lane, as the B operand of an MMA.
  uint4 solve[32];
  uint4 mix[32];
};
static_assert(sizeof(PreparedChunk<false>) == delta_record_bytes(false));
static_assert(sizeof(PreparedChunk<true>) == delta_record_bytes(true));

template <bool kPerChannel>
inline constexpr int kRingWidth = delta_ring_width(kPerChannel);
template <bool kPerChannel>
inline constexpr int kSlotHeadBytes = delta_head_bytes(kPerChannel);

// The warp's index. The shuffle tells the compiler that it is uniform.
__device__ inline int delta_warp() { return __shfl_sync(kFullWarp, threadIdx.x / 32, 0); }

// One value head of one run: where its inputs and its state lie.
template <bool kPerChannel>
class DeltaHead {
 public:
  __device__ DeltaHead(const DeltaArgs& args, int run_index, int index)
      : args(args), run(args.runs[run_index]), index(index) {}

  // The first convolution channel of this head's q, k or v (`part` 0, 1 or 2).
  __device__ int first_channel(int part) const {
    const DeltaShape& shape = args.shape;
    if (kPerChannel || part == 2) return (part * shape.key_heads + index) * kDeltaHeadSize;
    const int key_head = shape.tiled_heads ? index % shape.key_heads : index / (shape.value_heads / shape.key_heads);
    return (part * shape.key_heads + key_head) * kDeltaHeadSize;
  }
  __device__ int64_t row(int position) const { return run.first_row + position - run.position; }
  __device__ const Bf16* at(const DeltaColumns& columns, int position) const {
    return columns.first + row(position) * columns.stride;
  }
  __device__ uint8_t* state() const {
    return args.layer + run.slot * args.slot_bytes + index * kSlotHeadBytes<kPerChannel>;
  }
  __device__ Bf16* ring(uint32_t position) const {
    return reinterpret_cast<Bf16*>(state() + kDeltaStateBytes) + position % kDeltaRingRows * kRingWidth<kPerChannel>;
  }
  __device__ PreparedChunk<kPerChannel>* record(int number) const {
    return reinterpret_cast<PreparedChunk<kPerChannel>*>(args.prepared) + number * args.shape.value_heads + index;
  }

  const DeltaArgs& args;
  const DeltaRun run;
  const int index;
};

// Exits from a run that another kernel handles. The first block still writes the profile's timestamp.
__device__ inline void skip_run(const DeltaArgs& args) {
  if ((blockIdx.x | blockIdx.y) == 0) wait_for_previous_kernel(args.stamp);
}

}  // namespace lockstep::cuda
