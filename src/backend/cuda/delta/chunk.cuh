// The chunked (WY) form of the gated delta rule. To prepare a chunk is to compute all that needs neither the state nor
// the values.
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
  float4 whole[kHeadTiles][4];  // D(0, n), for the columns of a tile that lane l has at [l % 4]
};

// The part of a prepared chunk that the value heads of a key head share.
struct alignas(16) ChunkRows {
  HeadRows keys;
  HeadRows queries;
};

// The part that is one value head's own.
template <bool kPerChannel>
struct alignas(16) ChunkTerms {
  std::conditional_t<kPerChannel, ChannelDecays, HeadDecays> decays;
  // By lane, as the B operand of an MMA.
  uint4 solve[32];
  uint4 mix[32];
};
static_assert(sizeof(ChunkTerms<false>) == delta_terms_bytes(false));
static_assert(sizeof(ChunkTerms<true>) == delta_terms_bytes(true));

template <bool kPerChannel>
struct PreparedChunk {
  // What the state absorbs. Gated DeltaNet's decays to the chunk's end go into U instead.
  __device__ const HeadRows& absorbed_keys() const { return rows.keys; }

  ChunkRows rows;
  ChunkTerms<false> terms;
};

template <>
struct PreparedChunk<true> {
  __device__ const HeadRows& absorbed_keys() const { return keys_to_end; }

  ChunkRows rows;
  HeadRows keys_to_end;
  ChunkTerms<true> terms;
};

// A chunk's rows as a record has them: 16 of k, 16 of q, and for KDA 16 of the keys decayed to the end. They lie in two
// panels of 64 channels under the 128-byte swizzle, which wgmma reads and which gives ldmatrix no bank conflicts.
template <bool kPerChannel>
struct RecordRows {
  static constexpr int kQueries = kDeltaChunk;
  static constexpr int kAbsorbed = kPerChannel ? 2 * kDeltaChunk : 0;

  // A unit is 8 channels.
  __device__ uint4& at(uint32_t row, uint32_t unit) { return panels[unit / 8][row][(unit ^ row) % 8]; }

  uint4 panels[2][(kPerChannel ? 3 : 2) * kDeltaChunk][8];
};
static_assert(sizeof(RecordRows<false>) == delta_rows_bytes(false) &&
              sizeof(RecordRows<true>) == delta_rows_bytes(true));

// 16 bits of each value of a state: [tile of value columns][tile of key channels][lane]. See state.cuh.
using StatePlane = uint4[kHeadTiles][kHeadTiles][32];

// A value head's part of a slot. A position has the row of its remainder by the number of rows.
template <bool kPerChannel>
struct alignas(128) SlotHead {
  StatePlane rounded;
  StatePlane remainders;
  uint16_t ring[kDeltaRingRows][delta_ring_parts(kPerChannel)][kDeltaHeadSize];  // k as in ChunkRows; raw v and a
  Bf16 recent[kDeltaRecentRows][2][kDeltaHeadSize];                              // raw q and k
  Bf16 scalars[kDeltaRingRows][2];                                               // raw a and b
};
static_assert(sizeof(SlotHead<false>) == delta_head_bytes(false) && sizeof(SlotHead<true>) == delta_head_bytes(true));

// The parts of the convolution's channels, in order.
enum ConvPart { kQueryPart, kKeyPart, kValuePart };

// The warp's index. The shuffle tells the compiler that it is uniform.
__device__ inline int delta_warp() { return __shfl_sync(kFullWarp, threadIdx.x / 32, 0); }

// One value head of one run: where its weights, its state and its records lie.
template <bool kPerChannel>
class DeltaHead {
 public:
  __device__ DeltaHead(const DeltaArgs& args, const DeltaRun& run, int index) : args(args), run(run), index(index) {}

  __device__ int key_index() const {
    if constexpr (kPerChannel) return index;
    const int quotient = __umulhi(2 * index, args.key_reciprocal);
    return args.shape.tiled_heads ? index - quotient * args.shape.key_heads : quotient;
  }
  // The first convolution channel of this head's q, k or v.
  __device__ int first_channel(int part) const {
    return (part * args.shape.key_heads + (part == kValuePart ? index : key_index())) * kDeltaHeadSize;
  }
  // The step's row of a position.
  __device__ int64_t row(int position) const { return run.first_row + position - run.position; }
  // Whether a position has a token, in this step or an earlier one.
  __device__ bool has(uint32_t position) const { return position < run.end; }
  __device__ bool is_fresh(int position) const { return position >= run.position && position < run.end; }
  // The first position that goes to the ring. Writing from here overwrites nothing that its chunk reads.
  __device__ int first_kept() const { return max(run.position, run.new_boundary - (kConvTaps - 1)); }
  __device__ bool keeps(int position) const { return position >= first_kept() && position < run.end; }

  __device__ SlotHead<kPerChannel>& slot() const {
    return reinterpret_cast<SlotHead<kPerChannel>*>(args.layer + run.slot * args.slot_bytes)[index];
  }
  __device__ RecordRows<kPerChannel>& recorded_rows(int record) const {
    return reinterpret_cast<RecordRows<kPerChannel>*>(args.recorded_rows)[record * args.shape.key_heads + key_index()];
  }
  __device__ ChunkTerms<kPerChannel>& recorded_terms(int record) const {
    return reinterpret_cast<ChunkTerms<kPerChannel>*>(args.recorded_terms)[record * args.shape.value_heads + index];
  }

  const DeltaArgs& args;
  const DeltaRun run;
  const int index;
};

// sums += left * right^T, where `right` is laid out as load_tile leaves it.
__device__ inline void multiply_tiles(TileSums& sums, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
  mma_f16(sums[0], left, right[0], right[1]);
  mma_f16(sums[1], left, right[2], right[3]);
}

__device__ inline void load_tile(uint32_t (&tile)[4], const HeadRows& rows, int index) {
  load_matrices(tile, shared_address(&rows[0][16 * index] + tile_lane_offset(threadIdx.x % 32, kHeadStride)));
}

// Where a lane points to load or store 16 columns as a left operand.
__device__ inline uint32_t left_operand_address(const HeadRows& rows, int first_column) {
  return shared_address(&rows[threadIdx.x % 16][first_column + threadIdx.x % 32 / 16 * 8]);
}

// With half = x / 2, sigmoid(x) is (1 + tanh(half)) / 2 and SiLU(x) is half + half * tanh(half). That is one use of the
// special-function unit, where an exponential and a reciprocal are two.
__device__ inline float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
__device__ inline float silu_from_half(float half) { return fmaf(half, fast_tanh(half), half); }

// For sums that an epsilon keeps from being subnormal.
__device__ inline float fast_rsqrt(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float square_sum(float4 x) { return fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, x.x * x.x))); }

}  // namespace lockstep::cuda
