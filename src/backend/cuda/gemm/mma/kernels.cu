// The GEMM through mma.sync, for GPUs without wgmma: of one matrix, or grouped over an MoE layer's experts. Blocks are
// persistent. Each warp expands a stage's weight tiles once, into registers, and multiplies them by all the tokens of
// the block's tile. It keeps the order of GemmShape in one of two ways: a block runs the split-K parts in turn and
// keeps their total in L2, or each part is a work item and a later kernel adds them.
//
// Only the main loop differs between packings. So one kernel holds them all, and the long epilogue is compiled once.
#include "backend/cuda/gemm/mma/results.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

// A tile as scalar constants, which is all that device code may read.
template <int kIndex>
struct TileTraits {
  static constexpr MmaTile kTile = kMmaTiles[kIndex];
  static constexpr int kWarpRowTiles = kTile.warp_row_tiles, kRowTiles = kTile.row_tiles(), kTokens = kTile.tokens;
  static constexpr int kThreads = 32 * kTile.warps, kMostBlocks = kTile.most_blocks;
  template <Packing kPacking>
  struct Ring {
    static constexpr int kStages = kTile.stages(kPacking), kStageBytes = kTile.stage_bytes(kPacking);
    static_assert(kStages >= 2);
  };
  using Sums = float[kWarpRowTiles][kTokens / 8][4];
};

// Adds `slices` stages to the warp's sums. Tokens go in groups of 16, from the last that is there down to group 0, and
// each group loads the inputs of the next. So the block can change stage while group 0 keeps the tensor cores busy.
template <class Tile, class WeightTile>
__device__ __forceinline__ void multiply_slices(MmaRing<Tile>& ring, uint32_t shared, int first_row_tile, int tokens,
                                                int slices, typename Tile::Sums& sums) {
  using Ring = typename Tile::template Ring<WeightTile::kPacking>;
  constexpr int kRowTiles = Tile::kWarpRowTiles;
  const int lane = threadIdx.x % 32;
  const int last_group = (tokens - 1) / 16;
  const uint32_t own_inputs = shared + (lane / 16 * 8 + lane % 8) * kMmaSliceBytes + (lane / 8 % 2 ^ lane % 8) * 16;
  const auto* own_weights = static_cast<const uint8_t*>(
      __cvta_shared_to_generic(shared + MmaRing<Tile>::kWeightsOffset + first_row_tile * WeightTile::kBytes));

  WeightTile tiles[kRowTiles];
  uint32_t weights[4][kRowTiles][4];
  uint32_t inputs[4][4];
  const auto load_weights = [&] {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) tiles[r].load(own_weights + ring.offset() + r * WeightTile::kBytes, lane);
  };
  const auto load_inputs = [&](int group, int step) {
    load_matrices(inputs[step], (own_inputs ^ 32 * step) + ring.offset() + group * 16 * kMmaSliceBytes);
  };
  const auto multiply_group = [&](int group, int next) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const uint32_t* eight = inputs[step] + i / kRowTiles * 2;
        mma_bf16(sums[i % kRowTiles][2 * group + i / kRowTiles], weights[step][i % kRowTiles], eight[0], eight[1]);
      }
      load_inputs(next, step);
    }
  };

  load_weights();
#pragma unroll
  for (int step = 0; step < 4; ++step) load_inputs(last_group, step);
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i) {
      tiles[i % kRowTiles].expand(i / kRowTiles, weights[i / kRowTiles][i % kRowTiles]);
    }
#pragma unroll
    for (int group = Tile::kTokens / 16 - 1; group > 0; --group) {
      if (group <= last_group) multiply_group(group, group - 1);
    }
    const uint32_t freed = ring.template advance<Ring::kStages, Ring::kStageBytes>();
    load_weights();
    multiply_group(0, last_group);
    ring.request(freed, WeightTile::kBytes);
  } while (--slices > 0);
}

// Calls visit(four sums, their place among the block's totals) for the tokens that are there.
template <class Tile, class Visit>
__device__ void for_each_total(const MmaArgs& args, int tokens, typename Tile::Sums& sums, Visit visit) {
  constexpr int kRowTiles = Tile::kWarpRowTiles;
  constexpr int kCount = kRowTiles * Tile::kTokens / 8;
  constexpr int kAtOnce = kCount < 16 ? kCount : 16;
  float4* first = args.totals + blockIdx.x * kCount * Tile::kThreads + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i > 0 && i % kAtOnce == 0 && i / kRowTiles * 8 >= tokens) return;
    visit(sums[i % kRowTiles][i / kRowTiles], first + i * Tile::kThreads);
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMostBlocks) mma_gemm(const __grid_constant__ MmaArgs args) {
  extern __shared__ __align__(128) uint8_t stages[];
  // The shuffle keeps ptxas from computing the address anew in the main loop, from a slow special register.
  const uint32_t shared = __shfl_sync(kFullWarp, shared_address(stages), 0);
  const int first_row_tile = __shfl_sync(kFullWarp, threadIdx.x / 32, 0) * Tile::kWarpRowTiles;
  const int parts = args.shape.k_parts / args.plan.splits;
  const int part_slices = args.shape.k_tiles / args.shape.k_parts;
  wait_for_previous_kernel(args.stamp);
  const int items = MmaItem::count(args);
  MmaRing<Tile> ring(args, shared, items);
#pragma unroll 1
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const MmaItem item = MmaItem::at<Tile>(args, index);
    const int tokens = __shfl_sync(kFullWarp, item.tokens, 0);
#pragma unroll 1
    for (int part = 0;; ++part) {
      typename Tile::Sums sums = {};
#pragma unroll 1
      for (int left = part_slices; left > 0;) {
        const int slices = ring.reserve_slices(left);
        left -= slices;
        visit_weight_tile(
            args.shape.packing, [&]<class WeightTile>(WeightTile) __attribute__((always_inline)) {
              multiply_slices<Tile, WeightTile>(ring, shared, first_row_tile, tokens, slices, sums);
            });
      }
      if (part > 0) {
        for_each_total<Tile>(args, tokens, sums, [](float(&four)[4], const float4* place) {
          const float4 total = __ldcg(place);
          four[0] += total.x;
          four[1] += total.y;
          four[2] += total.z;
          four[3] += total.w;
        });
      }
      if (part + 1 == parts) {
        MmaResults<Tile>(args, item, first_row_tile).write(sums);
        break;
      }
      for_each_total<Tile>(args, tokens, sums, [](const float(&four)[4], float4* place) {
        __stcg(place, {four[0], four[1], four[2], four[3]});
      });
    }
  }
}

}  // namespace

Kernel<MmaArgs> mma_kernel(int tile) {
  constexpr std::array kKernels = {mma_gemm<TileTraits<0>>, mma_gemm<TileTraits<1>>, mma_gemm<TileTraits<2>>};
  static_assert(kKernels.size() == kMmaTiles.size());
  return kKernels.at(tile);
}

}  // namespace lockstep::cuda
