// The GEMM of expanded weights through wgmma, for more tokens than the fused GEMV takes. A k-slice is one weight tile.
// Each warp dequantises its own into registers as the A operand, while the previous one multiplies. The tokens are the
// B operand, in shared memory. It keeps the order of GemmShape in one of two ways: a block adds the split-K parts in a
// second accumulator, or each part is a work item and a later kernel adds them.
#include "backend/cuda/gemm/wgmma/block.cuh"
#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

template <class WeightTile, int kMostGroups, int kTileTokens>
class Expanding {
 public:
  static constexpr bool kIsFp8 = false;
  static constexpr int kGroups = kMostGroups;
  static constexpr int kTokens = kTileTokens;

  __device__ Expanding(const WgmmaArgs& args, uint8_t* shared, int warp)
      : args_(args),
        ring_(args.plan, shared_address(shared), 0, args.plan.stage_bytes),
        shared_(shared),
        first_inputs_(ConsumerCursor::held(shared_address(shared))),
        to_weights_(ConsumerCursor::held(kTokens * kSliceBytes + warp * WeightTile::kBytes)) {}

  __device__ void prepare(int /*row_tile*/) {}

  __device__ void multiply(float (&total)[kTokens / 2]) {
    constexpr bool kReduces = tile_reduces(kGroups, kTokens);
    float separate[kReduces ? kTokens / 2 : 1];
    auto& part = *reinterpret_cast<float(*)[kTokens / 2]>(kReduces ? separate : total);
    if constexpr (kReduces) {
#pragma unroll
      for (float& sum : total) sum = 0;
    }
    const int part_slices = args_.shape.k_tiles / args_.shape.k_parts;
    int remaining = args_.plan.slices;
    int slice = 0;
    const auto multiply_stage = [&](uint32_t(&weights)[4][4], uint32_t(&next)[4][4]) {
      const uint64_t inputs = swizzled_tile_descriptor(first_inputs_ + ring_.place());
      const uint32_t stage = ring_.advance();
      const bool is_next_full = ring_.is_full();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma(part, weights[i], inputs + 2 * i, i > 0 || slice > 0);
      wgmma_commit();
      if (--remaining > 0) expand_stage(is_next_full, next);
      wgmma_wait();
      pin(part);
      ring_.release(stage);
      if (++slice == part_slices && kReduces) {
        slice = 0;
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) total[i] += part[i];
      }
      return remaining > 0;
    };
    // Two sets of registers take turns. With a copy from one to the other, ptxas would merge them and overwrite weights
    // that a wgmma is still reading.
    uint32_t even[4][4];
    uint32_t odd[4][4];
    expand_stage(false, even);
#pragma unroll 1
    while (multiply_stage(even, odd) && multiply_stage(odd, even)) {
    }
  }

 private:
  __device__ void expand_stage(bool was_full, uint32_t (&weights)[4][4]) const {
    ring_.wait_unless(was_full);
    WeightTile tile;
    tile.load(shared_ + ring_.place() + to_weights_, threadIdx.x % 32);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      tile.expand(step, weights[step]);
      pin(weights[step]);
    }
  }

  const WgmmaArgs& args_;
  ConsumerCursor ring_;
  uint8_t* shared_;
  uint32_t first_inputs_;
  uint32_t to_weights_;
};

}  // namespace

Kernel<WgmmaArgs> expanding_gemm_kernel(Packing packing, const WgmmaTile& tile) {
  constexpr FeatureSet kNeeds = kTma | kClusters | kWgmma;
  return visit_weight_tile(packing, [&]<class WeightTile>(WeightTile) -> Kernel<WgmmaArgs> {
    switch (tile.tokens) {
      case 16:
        return {wgmma_gemm<Expanding<WeightTile, 3, 16>>, kNeeds};
      case 32:
        return {wgmma_gemm<Expanding<WeightTile, 3, 32>>, kNeeds};
      case 64:
        return {wgmma_gemm<Expanding<WeightTile, 3, 64>>, kNeeds};
      case 128:
        if (tile.groups == 3) return {wgmma_gemm<Expanding<WeightTile, 3, 128>>, kNeeds};
        return {wgmma_gemm<Expanding<WeightTile, 2, 128>>, kNeeds};
      case 176:
        return {wgmma_gemm<Expanding<WeightTile, 2, 176>>, kNeeds};
      default:
        return {wgmma_gemm<Expanding<WeightTile, 2, 256>>, kNeeds};
    }
  });
}

}  // namespace lockstep::cuda
