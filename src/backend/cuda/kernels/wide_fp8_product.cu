// Native FP8 products for more tokens than a chain takes. Both operands stay in shared memory, and while one warpgroup
// adds a block to its sums the other has the tensor cores.
#include "backend/cuda/kernels/fp8_blocks.cuh"
#include "backend/cuda/kernels/native_arguments.h"
#include "backend/cuda/kernels/wide_tile.cuh"

namespace lockstep::cuda {
namespace {

template <int kTileTokens>
struct Fp8Tile {
  static constexpr int kTokens = kTileTokens;
  static constexpr int kBlocks = fp8_stage_blocks(kTokens);
  // The registers hold a second set of sums for no more tokens than this.
  static constexpr int kPart = kTokens < 128 ? kTokens : 128;

  __device__ static void multiply_stage(ProductPipeline& pipeline, uint32_t weights, int block_units, uint32_t inputs,
                                        const BlockScales& scales, int block, float (&total)[kTokens / 2]) {
    BlockScale scale[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) scale[b] = scales.at(block + b);
    pipeline.wait_until_full();
#pragma unroll
    for (int first = 0; first < kTokens; first += kPart) {
      float sums[kBlocks][kPart / 2];
      wgmma_fence();
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        start_block(sums[b], weights + b * block_units, inputs + (b * kTokens + first) * (kFp8BlockCols / 16));
      }
      wgmma_commit();
      wgmma_wait();
      if (first + kPart == kTokens && threadIdx.x % 32 == 0) barrier_arrive(pipeline.empty(pipeline.stage()));
        // TMA fills a block past the last with zeros, which change no sum.
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        pin(sums[b]);
        add_block(total + first / 2, sums[b], scale[b]);
      }
      pin(total);
    }
  }

  __device__ static void multiply(const ProductArgs& args, ProductPipeline& pipeline, const ProductItem& item, int warp,
                                  float (&total)[kTokens / 2]) {
    constexpr int kInputUnits = kBlocks * kTokens * kFp8BlockCols / 16;
    const int blocks = args.shape.slabs / 2;
    const int block_units =
        (kTokens > kWideSmallTokens ? kWideRowTiles : args.plan.block_row_tiles) * kFp8BlockBytes / 16;
    const uint32_t weights = descriptor_at(shared_address(pipeline.weights()) + warp / 4 * 4 * kFp8BlockBytes) -
                             pipeline.stage() * kBlocks * block_units;
    const uint32_t inputs = descriptor_at(pipeline.inputs()) - pipeline.stage() * kInputUnits;
    BlockScales scales(args.block_scales, min(item.first_row_tile + warp, args.shape.row_tiles - 1), blocks);
#pragma unroll
    for (float& sum : total) sum = 0;
#pragma unroll 1
    for (int first = 0; first < blocks; first += BlockScales::kRun) {
      scales.reach(first);
      const int end = min(first + BlockScales::kRun, blocks);
#pragma unroll 1
      for (int block = first; block < end; block += kBlocks, pipeline.advance()) {
        multiply_stage(pipeline, weights + pipeline.stage() * kBlocks * block_units, block_units,
                       inputs + pipeline.stage() * kInputUnits, scales, block, total);
      }
    }
  }

  __device__ static bool is_staged(const ProductArgs& args) {
    return kTokens > kWideSmallTokens && args.plan.epilogue_bytes > 0;
  }

  __device__ static void store(const ProductArgs& args, const ProductItem& item, const float (&sums)[kTokens / 2],
                               const RowTerms (&terms)[2], const float* scales, int warp) {
    if (warp >= args.plan.block_row_tiles) return;
#pragma unroll
    for (int f = 0; f < kTokens / 8; ++f) {
      write_fragment(args, {sums[4 * f], sums[4 * f + 1], sums[4 * f + 2], sums[4 * f + 3]}, terms,
                     item.first_row_tile + warp, item.first_token + 8 * f, item.end_token, scales + 8 * f);
    }
  }
};

template <int kTokens>
__global__ void __launch_bounds__(kTokens <= kWideSmallTokens ? 288 : 384, kTokens <= kWideSmallTokens ? 2 : 1)
    fp8_product(const __grid_constant__ ProductArgs args) {
  constexpr bool kTradesRegisters = kTokens > kWideSmallTokens;
  constexpr int kBlocks = fp8_stage_blocks(kTokens);
  extern __shared__ __align__(1024) uint8_t shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int consumers = round_up(args.plan.block_row_tiles, 4);
  ProductPipeline pipeline(args, shared);
  pipeline.initialize(consumers);
  if (warp >= kWideRowTiles) {
    if constexpr (kTradesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x != 32 * kWideRowTiles) return;
    pipeline.produce_at(ceil_div(args.shape.slabs / 2, kBlocks), kBlocks, [](const ProductItem& item, int block) {
      return int3{0, item.first_row_tile, block};
    });
  } else {
    if constexpr (kTradesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    if (warp < consumers) consume_tiles<Fp8Tile<kTokens>>(args, pipeline, warp);
  }
}

}  // namespace

Kernel<ProductArgs> fp8_product_kernel(int tile_tokens) {
  switch (tile_tokens) {
    case 16:
      return fp8_product<16>;
    case 32:
      return fp8_product<32>;
    case 64:
      return fp8_product<64>;
    case 128:
      return fp8_product<128>;
    default:
      return fp8_product<256>;
  }
}

}  // namespace lockstep::cuda
