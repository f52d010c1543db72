// Products for many tokens on Hopper. Two warpgroups expand 64 weight rows each into registers and run them through
// wgmma against a tile of tokens, in the same k16 steps and segments as the narrow kernel.
#include "backend/cuda/weights/tiles.cuh"
#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/gemm/wgmma_consumer.cuh"

namespace lockstep::cuda {
namespace {

template <class Slab>
__device__ void expand_stage(const ProductPipeline& pipeline, int warp, int lane, uint32_t (&weights)[4][4]) {
  pipeline.wait_until_full();
  Slab slab;
  slab.load(pipeline.weights() + warp * Slab::kBytes, lane);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    slab.expand(step, weights[step]);
    pin(weights[step]);
  }
}

// Runs `segments` chains of `steps` slabs and leaves their sum in `total`.
template <class Slab, int kTokens>
__device__ void multiply_tile(ProductPipeline& pipeline, int segments, int steps, int warp, int lane,
                              float (&total)[kTokens / 2]) {
  constexpr bool kFolds = wide_tile_folds(kTokens);
  float separate[kFolds ? kTokens / 2 : 1];
  auto& chain = *reinterpret_cast<float(*)[kTokens / 2]>(kFolds ? separate : total);
  if constexpr (kFolds) {
#pragma unroll
    for (float& sum : total) sum = 0;
  }
  int remaining = segments * steps;
  int step = 0;
  const auto multiply_stage = [&](uint32_t(&weights)[4][4], uint32_t(&next)[4][4]) {
    const uint64_t inputs = swizzled_tile_descriptor(pipeline.inputs());
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma(chain, weights[i], inputs + 2 * i, i > 0 || step > 0);
    wgmma_commit();
    const int stage = pipeline.stage();
    pipeline.advance();
    if (--remaining > 0) expand_stage<Slab>(pipeline, warp, lane, next);
    wgmma_wait();
    pin(chain);
    if (lane == 0) barrier_arrive(pipeline.empty(stage));
    if (++step == steps && kFolds) {
      step = 0;
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) total[i] += chain[i];
    }
    return remaining > 0;
  };
  // The two sets take turns. Given a copy from one to the other, ptxas merges them and overwrites weights in use.
  uint32_t even[4][4];
  uint32_t odd[4][4];
  expand_stage<Slab>(pipeline, warp, lane, even);
#pragma unroll 1
  while (multiply_stage(even, odd) && multiply_stage(odd, even)) {
  }
}

template <int kTokens>
__device__ void store_floats(const ProductArgs& args, const ProductItem& item, const float (&sums)[kTokens / 2],
                             const RowTerms (&terms)[2], const float* scales, int row, int lane) {
  const bool raw = args.finish == Finish::kPartials;
  const int first = item.first_token + lane % 4 * 2;
  float* out = static_cast<float*>(args.out) + (int64_t{item.split} * args.tokens + first) * args.out_stride + row;
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int token = i / 4 * 8 + i % 2;
    const int half = i / 2 % 2;
    const float value = raw ? sums[i] : finish_product(sums[i], terms[half], scales[token + lane % 4 * 2]);
    if (first + token < args.tokens && row + 8 * half < args.outputs) out[token * args.out_stride + 8 * half] = value;
  }
}

template <class Slab, int kTileTokens>
struct ExpandedTile {
  static constexpr int kTokens = kTileTokens;

  __device__ static void multiply(const ProductArgs& args, ProductPipeline& pipeline, const ProductItem&, int warp,
                                  float (&sums)[kTokens / 2]) {
    multiply_tile<Slab, kTokens>(pipeline, args.shape.segments / args.plan.splits,
                                 args.shape.slabs / args.shape.segments, warp, threadIdx.x % 32, sums);
  }
  __device__ static bool is_staged(const ProductArgs& args) {
    return args.finish == Finish::kGated || args.finish == Finish::kActivation;
  }
  __device__ static void store(const ProductArgs& args, const ProductItem& item, const float (&sums)[kTokens / 2],
                               const RowTerms (&terms)[2], const float* scales, int warp) {
    const int lane = threadIdx.x % 32;
    store_floats<kTokens>(args, item, sums, terms, scales, (item.first_row_tile + warp) * kSlabRows + lane / 4, lane);
  }
};

template <class Slab, int kTokens>
__global__ void __launch_bounds__(kTokens <= kWideSmallTokens ? 288 : 384, kTokens <= kWideSmallTokens ? 2 : 1)
    wide_product(const __grid_constant__ ProductArgs args) {
  constexpr bool kTradesRegisters = kTokens > kWideSmallTokens;
  extern __shared__ __align__(1024) uint8_t shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  ProductPipeline pipeline(args, shared);
  pipeline.initialize(kWideRowTiles);
  if (warp >= kWideRowTiles) {
    if constexpr (kTradesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 32 * kWideRowTiles) pipeline.produce(args.shape.slabs / args.plan.splits, 1, Slab::kBytes);
  } else {
    if constexpr (kTradesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume_tiles<ExpandedTile<Slab, kTokens>>(args, pipeline, warp);
  }
}

}  // namespace

Kernel<ProductArgs> wide_product_kernel(Packing packing, int tile_tokens) {
  return visit_slab(packing, [&]<class Slab>(Slab) -> Kernel<ProductArgs> {
    switch (tile_tokens) {
      case 16:
        return wide_product<Slab, 16>;
      case 32:
        return wide_product<Slab, 32>;
      case 64:
        return wide_product<Slab, 64>;
      case 128:
        return wide_product<Slab, 128>;
      case 176:
        return wide_product<Slab, 176>;
      default:
        return wide_product<Slab, 256>;
    }
  });
}

}  // namespace lockstep::cuda
