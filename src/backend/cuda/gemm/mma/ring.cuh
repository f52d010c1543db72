// The work items of the mma.sync GEMM, and the ring of stages through which all threads of a block load them with
// cp.async. The loads run ahead into the block's next items, so an epilogue does not stop them.
#pragma once

#include "backend/cuda/gemm/mma/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"

namespace lockstep::cuda {

// For a grouped GEMM, routing decides all of this, so use it only after the wait for the previous kernel.
struct MmaItem {
  int first_row_tile = 0;
  int first_token = 0;  // or the first entry of the lists
  int tokens = 0;
  int split = 0;
  int place = 0;

  __device__ static int count(const MmaArgs& args) {
    const MmaPlan& plan = args.plan;
    return (args.groups.tiles != nullptr ? *args.groups.count : plan.token_tiles * plan.splits) * plan.row_blocks;
  }

  template <class Tile>
  __device__ static MmaItem at(const MmaArgs& args, int index) {
    const MmaPlan& plan = args.plan;
    if (args.groups.tiles != nullptr) {
      const ExpertTile tile = args.groups.tiles[index / plan.row_blocks];
      return {index % plan.row_blocks * Tile::kRowTiles, tile.first_row, tile.end_row - tile.first_row, 0, tile.place};
    }
    const MmaItemPlace place = place_of_item(plan, index);
    const int first_token = place.token_tile * Tile::kTokens;
    return {place.row_block * Tile::kRowTiles, first_token, min(args.tokens - first_token, Tile::kTokens), place.split};
  }

  // The row of the item's token `index`, or of its last one, among rows that have `rank_rows` for each rank.
  __device__ int row_of(const MmaArgs& args, int index, int rank_rows) const {
    const int at = first_token + min(index, tokens - 1);
    if (args.groups.tiles == nullptr) return at;
    const uint32_t entry = args.groups.lists[at];
    return entry / kMaxActiveExperts + entry % kMaxActiveExperts * rank_rows;
  }
};

// A stage is [token][64 columns] under the 128-byte swizzle, and then a weight tile of each row tile. Row tiles beyond
// the last are not loaded, and their sums are dropped.
template <class Tile>
class MmaRing {
 public:
  static constexpr int kWeightsOffset = Tile::kTokens * kMmaSliceBytes;

  __device__ MmaRing(const MmaArgs& args, uint32_t shared, int items) : args_(args), shared_(shared), items_(items) {
#pragma unroll 1
    for (int stage = 0; stage < args.plan.stages; ++stage) {
      reserve_slices(1);
      request(stage * args.plan.stage_bytes, args.plan.weight_tile_bytes);
    }
    wait_for_async_copies<1>();
    __syncthreads();
  }

  // Of the stage in use, in shared memory.
  __device__ uint32_t offset() const { return offset_; }

  // Returns how many of `wanted` slices lie in the item that is being loaded. The caller then requests so many.
  __device__ int reserve_slices(int wanted) {
    if (slices_left_ == 0) start_item();
    const int slices = min(wanted, slices_left_);
    slices_left_ -= slices;
    return slices;
  }

  // Called by the whole block when it has read the stage in use. Returns the offset of that, for `request`.
  template <int kStages, int kStageBytes>
  __device__ uint32_t advance() {
    wait_for_async_copies<kStages - 2>();
    __syncthreads();
    const uint32_t freed = offset_;
    offset_ = freed == (kStages - 1) * kStageBytes ? 0 : freed + kStageBytes;
    return freed;
  }

  __device__ void request(uint32_t offset, int tile_bytes) {
    const uint32_t to_weights =
        shared_ + offset + kWeightsOffset + threadIdx.x / kTileThreads * tile_bytes + threadIdx.x % kTileThreads * 16;
#pragma unroll
    for (int byte = 0; byte < tile_bytes; byte += 16 * kTileThreads) {
      if (byte < weight_bytes_) async_copy(to_weights + byte, weights_ + byte);
    }
    const uint32_t to_inputs = shared_ + offset + (threadIdx.x ^ threadIdx.x / 8 % 8) * 16;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = round * kRoundTokens;
      async_copy(to_inputs + token * kMmaSliceBytes, inputs_ + rows_[round], token < tokens_);
    }
    commit_async_copies();
    weights_ += tile_bytes;
    inputs_ += kMmaSliceBytes / sizeof(uint4);
  }

 private:
  static constexpr int kTileThreads = Tile::kThreads / Tile::kRowTiles;
  static constexpr int kRoundTokens = Tile::kThreads / 8;
  static constexpr int kRounds = Tile::kTokens / kRoundTokens;

  __device__ void start_item() {
    if (next_item_ >= items_) {
      slices_left_ = INT32_MAX;
      weight_bytes_ = tokens_ = 0;
      return allow_next_kernel();
    }
    const MmaItem item = MmaItem::at<Tile>(args_, next_item_);
    next_item_ += gridDim.x;
    slices_left_ = args_.shape.k_tiles / args_.plan.splits;
    const int first_slice = item.split * slices_left_;
    const int row_tile = item.first_row_tile + threadIdx.x / kTileThreads;
    const int byte = threadIdx.x % kTileThreads * 16;
    const int tile_bytes = args_.plan.weight_tile_bytes;
    weight_bytes_ = row_tile < args_.shape.row_tiles ? tile_bytes - byte : 0;
    weights_ = args_.weights + int64_t{item.place} * kPlaceBytes +
               (int64_t{row_tile} * args_.shape.k_tiles + first_slice) * tile_bytes + byte;
    tokens_ = item.tokens - threadIdx.x / 8;
    inputs_ = reinterpret_cast<const uint4*>(args_.in + first_slice * kTileCols) + threadIdx.x % 8;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const uint32_t row = item.row_of(args_, round * kRoundTokens + threadIdx.x / 8, args_.groups.rank_rows);
      rows_[round] = row * (args_.in_stride / 8);
    }
  }

  const MmaArgs& args_;
  const uint32_t shared_;
  const int items_;
  uint32_t offset_ = 0;
  int next_item_ = blockIdx.x;
  int slices_left_ = 0;
  // This thread's share of the next slice. The two counts begin at its first byte and token.
  const uint8_t* weights_ = nullptr;
  const uint4* inputs_ = nullptr;
  int weight_bytes_ = 0;
  int tokens_ = 0;
  uint32_t rows_[kRounds] = {};  // from `inputs_`
};

}  // namespace lockstep::cuda
