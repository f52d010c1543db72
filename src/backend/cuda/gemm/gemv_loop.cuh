// The main loop of the fused GEMV: one warp multiplies one split-K part of one row tile, through mma.sync. Weights are
// the A operand and the tokens the B operand.
//
// With 4-bit weights the loop is bound by the instructions that a scheduler can issue. It is barely quicker than an
// H200's memory, and only that margin makes up for the time lost between matrices. So every instruction counts.
#pragma once

#include <cstddef>

#include "backend/cuda/gemm/gemv_codebook.cuh"
#include "backend/cuda/gemm/gemv_ring.cuh"

namespace lockstep::cuda {

// With kStreamsInputs, each stage's inputs come in a slot of their own. Otherwise they are all in shared memory, and so
// is the codebook.
template <int kTokenTiles, bool kStreamsInputs, PackingSet kPackings>
class GemvLoop {
 public:
  __device__ GemvLoop(const GemvMemory& memory, const GemvMatrix& matrix, uint8_t* shared, int warp)
      : memory_(memory),
        shared_(shared),
        warp_(warp),
        steps_(matrix.plan.steps),
        codebook_stride_(matrix.plan.codebook_stride),
        // A barrier counts all twelve warps, so warp 0 also arrives for those with no work in this matrix.
        arrivals_(warp == 0 ? 1 + matrix.plan.idle_warps : 1),
        packing_(warp + matrix.plan.idle_warps < kMmaWarps ? static_cast<int>(matrix.shape.packing) : kIdle) {
    const GemvPlan& plan = matrix.plan;
    const uint32_t first = shared_address(shared) + memory.inputs_offset;
    const int block_part = plan.traders > 1 ? 0 : k_part_of(matrix, warp);
    // Lanes past the last token read it again; their sums are dropped.
    const int token = min(lane_ % 8, matrix.tokens - 1);
    if constexpr (kStreamsInputs) {
#pragma unroll
      for (int tile = 0; tile < kPlacedTiles; ++tile) {
        const uint32_t row = (block_part * plan.stage_tiles + tile) * plan.input_rows + token;
        inputs_[tile] = first + row * kTileInputBytes + (lane_ / 8 ^ row % 8) * 16;
      }
    } else {
      inputs_[0] = first + token * plan.input_row_bytes + block_part * plan.steps * plan.stage_tiles * kTileInputBytes +
                   lane_ / 8 * 16;
    }
  }

  __device__ void run(RingCursor& stage, float (&sums)[kTokenTiles][4]) const {
    if (packing_ == kIdle) return stage.skip(steps_, memory_.slots);
    visit_weight_tile_in<kPackings>(static_cast<Packing>(packing_), [&]<class WeightTile>(WeightTile blank) {
      if constexpr (kStreamsInputs) {
        multiply(blank, stage, sums);
      } else {
        const uint32_t codebook = shared_address(shared_) + memory_.codebook_offset;
        multiply(with_kept_codebook<WeightTile>(codebook, codebook_stride_), stage, sums);
      }
    });
  }

 private:
  static constexpr int kIdle = -1;
  static constexpr int kTileInputBytes = 2 * kTileCols;

  // The weight tiles of a stage whose inputs the swizzle may place differently.
  static constexpr int kPlacedTiles = kStreamsInputs && kTokenTiles == 1 ? 2 : 1;

  // What this lane adds to a stage's place, for the ldmatrix of 32 columns.
  __device__ uint32_t input_offset(int weight_tile, int half) const {
    if constexpr (!kStreamsInputs) return weight_tile * kTileInputBytes + 64 * half;
    if constexpr (kPlacedTiles == 2) return inputs_[weight_tile] ^ 64 * half;
    return (inputs_[0] ^ 64 * half) + weight_tile * kGemvTokens * kTileInputBytes;
  }

  // The inner loop runs up to the ring's end, so it only has to count up.
  template <class WeightTile>
  __device__ void multiply(const WeightTile& blank, RingCursor& stage, float (&sums)[kTokenTiles][4]) const {
    constexpr int kTiles = mma_stage_tiles(WeightTile::kPacking);
    int left = steps_;
#pragma unroll 1
    do {
      const int run = min(left, memory_.slots - stage.slot);
      const uint8_t* weights =
          shared_ + memory_.ring_offset + stage.slot * memory_.slot_bytes + warp_ * kTiles * WeightTile::kBytes;
      uint32_t full = shared_address(shared_) + offsetof(RingBarriers, full) + stage.slot * sizeof(uint64_t);
      const uint32_t end = full + run * sizeof(uint64_t);
      uint32_t inputs =
          kStreamsInputs ? stage.slot * input_stride<kTiles>() : inputs_[0] + (steps_ - left) * input_stride<kTiles>();
#pragma unroll 1
      do {
        multiply_stage<kTiles>(blank, full, stage.parity, weights, inputs, sums);
        weights += memory_.slot_bytes;
        full += sizeof(uint64_t);
        inputs += input_stride<kTiles>();
      } while (full != end);
      left -= run;
      stage.slot += run - 1;
      stage.advance(memory_.slots);
    } while (left > 0);
  }

  template <int kTiles>
  __device__ int input_stride() const {
    return kStreamsInputs ? memory_.input_slot_bytes : kTiles * kTileInputBytes;
  }

  template <int kTiles, class WeightTile>
  __device__ void multiply_stage(const WeightTile& blank, uint32_t full, uint32_t parity, const uint8_t* weights,
                                 uint32_t inputs, float (&sums)[kTokenTiles][4]) const {
    WeightTile tiles[kTiles];
    barrier_wait(full, parity);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i] = blank;
      tiles[i].load(weights + i * WeightTile::kBytes, lane_);
    }
    if (kStreamsInputs) barrier_wait(full + offsetof(RingBarriers, inputs_full), parity);
    uint32_t tokens[kTokenTiles][4];
#pragma unroll
    for (int step = 0; step < 4 * kTiles; ++step) {
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const uint32_t address = inputs + input_offset(step / 4, step / 2 % 2) + t * kTokenTile * kTileInputBytes;
        if (step % 2 == 0) load_matrices(tokens[t], address);
      }
      uint32_t expanded[4];
      tiles[step / 4].expand(step % 4, expanded);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
        mma_bf16(sums[t], expanded, tokens[t][step % 2 * 2], tokens[t][step % 2 * 2 + 1]);
    }
    // A warp's loads from shared memory end in order, and ldmatrix keeps its place, so the last one stands for all.
    const uint32_t loaded = kStreamsInputs ? tokens[kTokenTiles - 1][0] : 0;
    barrier_arrive_after(tiles[0].dependency() | tiles[kTiles - 1].dependency() | loaded,
                         full + offsetof(RingBarriers, empty), arrivals_);
  }

  const GemvMemory& memory_;
  const uint8_t* const shared_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  const int steps_;
  const int& codebook_stride_;
  const int arrivals_;
  const int packing_;
  uint32_t inputs_[kPlacedTiles];
};

}  // namespace lockstep::cuda
