// One warp's share of one matrix in a fused GEMV for several tokens: one split-K part of one row tile for each work
// item.
#pragma once

#include <type_traits>

#include "backend/cuda/gemm/gemv_epilogue.cuh"
#include "backend/cuda/gemm/gemv_loop.cuh"

namespace lockstep::cuda {

enum GemvBarrier : uint8_t { kMatrixMayStart = 1, kMmaWarpsMeet, kSumsReady, kMatrixDone };

inline constexpr int kScaleThreads = 32 * kGemvScaleWarps;

// A NativeGemv, unless it is void, multiplies the matrices whose inputs are quantised.
template <int kTokenTiles, class NativeGemv, PackingSet kPackings>
class GemvWarp {
 public:
  __device__ GemvWarp(const GemvArgs& args, const GemvMatrix& matrix, uint8_t* shared, RingCursor& stage, int warp)
      : memory_(args.memory),
        matrix_(matrix),
        plan_(matrix.plan),
        shared_(shared),
        stage_(stage),
        warp_(warp),
        item_(first_item(matrix)),
        loop_(args.memory, matrix, shared, warp) {
    prepare_item();
  }

  __device__ void run() {
    if (item_ >= plan_.items) return;
    // Otherwise a warp needs only its own sums, and goes from item to item at its own pace.
    const bool meets = is_native() || matrix_.shape.k_parts > 1;
    for (;;) {
      const bool is_first = item_ < gridDim.x;
      epilogue_.load_residual(matrix_, k_part_of(matrix_, warp_));
      float sums[kTokenTiles][4] = {};
      if (!is_native()) {
        loop_.run(stage_, sums);
      } else if constexpr (kHasNative) {
        NativeGemv(memory_, matrix_, shared_, stage_, warp_).multiply(row_tile(), is_first, sums[0]);
      }
      if (trades()) {
        uint4* traded = matrix_.traded_sums;
        epilogue_.trade_sums(traded + traded_to_, traded + epilogue_.traded_at(item_, warp_), sums);
      }
      if (meets) epilogue_.leave_sums(shared_, warp_, sums);
      if (is_first || meets) sync_warps(kSumsReady, kMmaThreads + (is_first ? kScaleThreads : 0));
      if (is_working()) epilogue_.finish(matrix_, shared_, warp_, k_part_of(matrix_, warp_), is_native(), sums);
      item_ += gridDim.x;
      if (item_ >= plan_.items) return;
      prepare_item();
      if (meets) sync_warps(kMmaWarpsMeet, kMmaThreads);
    }
  }

 private:
  static constexpr bool kHasNative = !std::is_void_v<NativeGemv>;

  __device__ bool is_native() const { return kHasNative && plan_.is_native(); }
  __device__ bool is_working() const { return block_tile_of(plan_, warp_) < plan_.block_row_tiles; }
  __device__ bool trades() const { return !kHasNative && plan_.traders > 1 && is_working(); }
  __device__ int row_tile() const { return item_ * plan_.block_row_tiles + block_tile_of(plan_, warp_); }
  __device__ GemvHeader& header() const { return *reinterpret_cast<GemvHeader*>(shared_); }
  __device__ void prepare_item() {
    epilogue_.prepare(matrix_, header().rows[warp_], is_working() ? row_tile() : matrix_.shape.row_tiles);
  }

  // A warp that trades multiplies row tile `warp_` of the pool, for the warp of another block that stands for its part.
  __device__ uint32_t find_trader() const {
    if (!trades()) return 0;
    const int k_part = first_part(plan_, item_);
    const int owner = warp_ / plan_.block_row_tiles;
    return epilogue_.traded_at(item_ - k_part + owner,
                               (warp_ - owner * plan_.block_row_tiles) * plan_.traders + k_part);
  }

  const GemvMemory& memory_;
  const GemvMatrix& matrix_;
  const GemvPlan& plan_;
  uint8_t* const shared_;
  RingCursor& stage_;
  const int warp_;
  int item_;
  const GemvLoop<kTokenTiles, true, kPackings> loop_;
  GemvEpilogue<kTokenTiles> epilogue_;
  const uint32_t traded_to_ = find_trader();
};

}  // namespace lockstep::cuda
