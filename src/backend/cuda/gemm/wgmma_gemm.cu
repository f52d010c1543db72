// The GEMM for more than 8 tokens through wgmma. A work item is 128 weight rows by 16 to 256 tokens. Two warpgroups
// dequantise 64 rows each into registers as the A operand, while the previous stage multiplies. The tokens are the B
// operand, in shared memory. It keeps the order of GemmShape in one of two ways: a block adds the split-K parts in a
// second accumulator, or each part is a work item and a later kernel adds them.
#include "backend/cuda/gemm/wgmma_consumer.cuh"
#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

template <class WeightTile>
__device__ void expand_stage(const GemmPipeline& pipeline, int warp, int lane, uint32_t (&weights)[4][4]) {
  pipeline.wait_until_full();
  WeightTile tile;
  tile.load(pipeline.weights() + warp * WeightTile::kBytes, lane);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    tile.expand(step, weights[step]);
    pin(weights[step]);
  }
}

// Runs `k_parts` split-K parts of `steps` weight tiles each, and leaves their sum in `total`.
template <class WeightTile, int kTokens>
__device__ void multiply_tile(GemmPipeline& pipeline, int k_parts, int steps, int warp, int lane,
                              float (&total)[kTokens / 2]) {
  constexpr bool kReduces = wgmma_tile_reduces(kTokens);
  float separate[kReduces ? kTokens / 2 : 1];
  auto& part = *reinterpret_cast<float(*)[kTokens / 2]>(kReduces ? separate : total);
  if constexpr (kReduces) {
#pragma unroll
    for (float& sum : total) sum = 0;
  }
  int remaining = k_parts * steps;
  int step = 0;
  const auto multiply_stage = [&](uint32_t(&weights)[4][4], uint32_t(&next)[4][4]) {
    const uint64_t inputs = swizzled_tile_descriptor(pipeline.inputs());
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) wgmma(part, weights[i], inputs + 2 * i, i > 0 || step > 0);
    wgmma_commit();
    const int stage = pipeline.stage();
    pipeline.advance();
    if (--remaining > 0) expand_stage<WeightTile>(pipeline, warp, lane, next);
    wgmma_wait();
    pin(part);
    if (lane == 0) barrier_arrive(pipeline.empty(stage));
    if (++step == steps && kReduces) {
      step = 0;
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) total[i] += part[i];
    }
    return remaining > 0;
  };
  // Two sets of registers take turns. With a copy from one to the other, ptxas would merge them and overwrite weights
  // that a wgmma is still reading.
  uint32_t even[4][4];
  uint32_t odd[4][4];
  expand_stage<WeightTile>(pipeline, warp, lane, even);
#pragma unroll 1
  while (multiply_stage(even, odd) && multiply_stage(odd, even)) {
  }
}

template <int kTokens>
__device__ void store_floats(const GemmArgs& args, const GemmItem& item, const float (&sums)[kTokens / 2],
                             const RowTerms (&terms)[2], const float* scales, int row, int lane) {
  const bool raw = args.epilogue == Epilogue::kPartials;
  const int first = item.first_token + lane % 4 * 2;
  float* out = static_cast<float*>(args.out) + (int64_t{item.split} * args.tokens + first) * args.out_stride + row;
#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) {
    const int token = i / 4 * 8 + i % 2;
    const int half = i / 2 % 2;
    const float value = raw ? sums[i] : scale_and_bias(sums[i], terms[half], scales[token + lane % 4 * 2]);
    if (first + token < args.tokens && row + 8 * half < args.outputs) out[token * args.out_stride + 8 * half] = value;
  }
}

template <class WeightTile, int kTileTokens>
struct ExpandedTile {
  static constexpr int kTokens = kTileTokens;

  __device__ static void multiply(const GemmArgs& args, GemmPipeline& pipeline, const GemmItem&, int warp,
                                  float (&sums)[kTokens / 2]) {
    multiply_tile<WeightTile, kTokens>(pipeline, args.shape.k_parts / args.plan.splits,
                                       args.shape.k_tiles / args.shape.k_parts, warp, threadIdx.x % 32, sums);
  }
  __device__ static bool is_staged(const GemmArgs& args) {
    return args.epilogue == Epilogue::kGated || args.epilogue == Epilogue::kActivation;
  }
  __device__ static void store(const GemmArgs& args, const GemmItem& item, const float (&sums)[kTokens / 2],
                               const RowTerms (&terms)[2], const float* scales, int warp) {
    const int lane = threadIdx.x % 32;
    store_floats<kTokens>(args, item, sums, terms, scales, (item.first_row_tile + warp) * kTileRows + lane / 4, lane);
  }
};

template <class WeightTile, int kTokens>
__global__ void __launch_bounds__(kTokens <= kWgmmaSmallTokens ? 288 : 384, kTokens <= kWgmmaSmallTokens ? 2 : 1)
    wgmma_gemm(const __grid_constant__ GemmArgs args) {
  constexpr bool kTradesRegisters = kTokens > kWgmmaSmallTokens;
  extern __shared__ __align__(1024) uint8_t shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  GemmPipeline pipeline(args, shared);
  pipeline.initialize(kWgmmaRowTiles);
  if (warp >= kWgmmaRowTiles) {
    if constexpr (kTradesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x == 32 * kWgmmaRowTiles)
      pipeline.produce(args.shape.k_tiles / args.plan.splits, 1, WeightTile::kBytes);
  } else {
    if constexpr (kTradesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume_tiles<ExpandedTile<WeightTile, kTokens>>(args, pipeline, warp);
  }
}

}  // namespace

Kernel<GemmArgs> wgmma_gemm_kernel(Packing packing, int tile_tokens) {
  return visit_weight_tile(packing, [&]<class WeightTile>(WeightTile) -> Kernel<GemmArgs> {
    switch (tile_tokens) {
      case 16:
        return {wgmma_gemm<WeightTile, 16>, kTma | kWgmma};
      case 32:
        return {wgmma_gemm<WeightTile, 32>, kTma | kWgmma};
      case 64:
        return {wgmma_gemm<WeightTile, 64>, kTma | kWgmma};
      case 128:
        return {wgmma_gemm<WeightTile, 128>, kTma | kWgmma};
      case 176:
        return {wgmma_gemm<WeightTile, 176>, kTma | kWgmma};
      default:
        return {wgmma_gemm<WeightTile, 256>, kTma | kWgmma};
    }
  });
}

}  // namespace lockstep::cuda
