// One warp's share of one matrix in a fused GEMV: one split-K part of one row tile for each work item, through
// mma.sync. Weights are the A operand and the tokens the B operand.
//
// With 4-bit weights the main loop is bound by the instructions that a scheduler can issue: a k16 step takes 24 cycles
// to expand and multiply, and memory delivers one in 43. Only that margin makes up for the time lost at barriers, so
// every other instruction in the loop counts.
#pragma once

#include <type_traits>

#include "backend/cuda/gemm/gemv_epilogue.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {

enum GemvBarrier : uint8_t { kMatrixMayStart = 1, kMmaWarpsMeet, kSumsReady, kMatrixDone };

inline constexpr int kMmaThreads = 32 * kMmaWarps;
inline constexpr int kScaleThreads = 32 * kGemvScaleWarps;

// The shuffle keeps the compiler from computing the value again in every round of a loop.
__device__ inline int computed_once(int value) { return __shfl_sync(kFullWarp, value, 0); }

// How far a warp has read the two rings.
struct GemvCursors {
  RingCursor stage;
  Chunk chunk;
};

// A NativeGemv, unless it is void, multiplies the matrices whose inputs are quantised.
template <int kTokenTiles, class NativeGemv>
class GemvWarp {
 public:
  __device__ GemvWarp(const GemvArgs& args, const GemvMatrix& matrix, uint8_t* shared, GemvCursors& cursors, int warp)
      : memory_(args.memory),
        matrix_(matrix),
        plan_(matrix.plan),
        shared_(shared),
        stage_(cursors.stage),
        chunk_(cursors.chunk),
        warp_(warp),
        block_tile_(warp * plan_.warp_to_tile >> 8),
        k_part_(warp - block_tile_ * matrix.shape.k_parts),
        item_(first_item(matrix)) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      // Lanes past the last token read it again; their sums are dropped.
      const int row = (trades() ? 0 : k_part_) * matrix.tokens + min(tile * kTokenTile + lane_ % 8, matrix.tokens - 1);
      inputs_[tile] = shared_address(shared) + memory_.inputs_offset + row * plan_.chunk_row_bytes + lane_ / 8 * 16;
    }
    prepare_item();
  }

  __device__ void run() {
    if (item_ >= plan_.items) return;
    // Otherwise a warp reads only its own sums, and goes from item to item at its own pace.
    const bool meets = is_native() || matrix_.shape.k_parts > 1;
    for (int round = 0;; ++round) {
      epilogue_.load_residual(matrix_, k_part_);
      float sums[kTokenTiles][4] = {};
      if (!is_native()) {
        multiply(sums);
      } else if constexpr (kHasNative) {
        NativeGemv(memory_, matrix_, shared_, stage_, warp_).multiply(row_tile(), round, sums[0]);
      }
      if (trades() && is_working()) epilogue_.trade_sums(matrix_, traded_to(), epilogue_.traded_at(item_, warp_), sums);
      epilogue_.leave_sums(shared_, warp_, sums);
      if (round == 0 || meets) sync_threads(kSumsReady, kMmaThreads + (round == 0 ? kScaleThreads : 0));
      if (is_working()) epilogue_.finish(matrix_, shared_, warp_, k_part_, is_native());
      item_ += gridDim.x;
      if (item_ >= plan_.items) return;
      prepare_item();
      if (meets) sync_threads(kMmaWarpsMeet, kMmaThreads);
    }
  }

 private:
  static constexpr bool kHasNative = !std::is_void_v<NativeGemv>;

  __device__ bool is_native() const { return kHasNative && plan_.is_native(); }
  __device__ bool trades() const { return !kHasNative && plan_.traders > 1; }
  __device__ bool is_working() const { return block_tile_ < plan_.block_row_tiles; }
  __device__ int row_tile() const { return item_ * plan_.block_row_tiles + block_tile_; }
  __device__ GemvHeader& header() const { return *reinterpret_cast<GemvHeader*>(shared_); }
  __device__ void prepare_item() {
    epilogue_.prepare(matrix_, header().rows[warp_], is_working() ? row_tile() : matrix_.shape.row_tiles);
  }

  // A warp that trades multiplies row tile `warp_` of the pool, for the warp of another block that stands for its part.
  __device__ int traded_to() const {
    const int k_part = first_part(plan_, item_);
    const int owner = warp_ / plan_.block_row_tiles;
    return epilogue_.traded_at(item_ - k_part + owner,
                               (warp_ - owner * plan_.block_row_tiles) * plan_.traders + k_part);
  }

  __device__ void multiply(float (&sums)[kTokenTiles][4]) {
    if (!is_working()) return sit_out();
    // A barrier counts all twelve warps, so warp 0 also arrives for those with no work in this matrix.
    const int arrivals = threadIdx.x == 0 ? 1 + plan_.idle_warps : 1;
    visit_weight_tile(matrix_.shape.packing, [&]<class WeightTile>(WeightTile) {
      constexpr int kTiles = mma_stage_tiles(WeightTile::kPacking);
      const uint8_t* weights = shared_ + computed_once(memory_.ring_offset + warp_ * kTiles * WeightTile::kBytes);
      int left = plan_.steps;
#pragma unroll 1
      do {
        multiply_chunk<WeightTile, kTiles>(weights, min(left, plan_.chunk_steps), arrivals, sums);
        left -= plan_.chunk_steps;
      } while (left > 0);
    });
  }

  __device__ void sit_out() {
#pragma unroll 1
    for (int step = 0; step < plan_.steps; ++step) stage_.advance(memory_.slots);
    chunk_.number += plan_.chunks;
  }

  template <class WeightTile, int kTiles>
  __device__ void multiply_chunk(const uint8_t* weights, int steps, int arrivals, float (&sums)[kTokenTiles][4]) {
    constexpr int kInputBytes = 2 * kTileCols;
    int offset = chunk_slot_ * plan_.chunk_slot_bytes;
    const int end = computed_once(offset + steps * kTiles * kInputBytes);
    barrier_wait(chunk_.full(header()), chunk_.parity());
#pragma unroll 1
    do {
      WeightTile tiles[kTiles];
      barrier_wait(shared_address(&header().full[stage_.slot]), stage_.parity);
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        tiles[i].load(weights + stage_.slot * memory_.slot_bytes + i * WeightTile::kBytes, lane_);
      }
#pragma unroll
      for (int i = 0; i < kTiles; ++i, offset += kInputBytes) add_tile(tiles[i], offset, sums);
      barrier_arrive_after(tiles[0].dependency() | tiles[kTiles - 1].dependency(),
                           shared_address(&header().empty[stage_.slot]), arrivals);
      stage_.advance(memory_.slots);
    } while (offset != end);
    barrier_arrive_after(__float_as_uint(sums[0][0]) | __float_as_uint(sums[kTokenTiles - 1][0]),
                         chunk_.empty(header()), arrivals);
    ++chunk_.number;
    chunk_slot_ = chunk_slot_ + 1 == plan_.chunk_slots ? 0 : chunk_slot_ + 1;
  }

  template <class WeightTile>
  __device__ void add_tile(const WeightTile& tile, int offset, float (&sums)[kTokenTiles][4]) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      uint32_t tokens[kTokenTiles][4];
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) load_matrices(tokens[t], inputs_[t] + offset + 64 * pair);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        uint32_t weights[4];
        tile.expand(2 * pair + step, weights);
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) mma_bf16(sums[t], weights, tokens[t][2 * step], tokens[t][2 * step + 1]);
      }
    }
  }

  const GemvMemory& memory_;
  const GemvMatrix& matrix_;
  const GemvPlan& plan_;
  uint8_t* const shared_;
  RingCursor& stage_;
  Chunk& chunk_;
  const int lane_ = threadIdx.x % 32;
  const int warp_;
  const int block_tile_;
  const int k_part_;
  int item_;
  int chunk_slot_ = 0;
  uint32_t inputs_[kTokenTiles];  // what this lane passes to ldmatrix, in the first slot
  GemvEpilogue<kTokenTiles> epilogue_;
};

}  // namespace lockstep::cuda
