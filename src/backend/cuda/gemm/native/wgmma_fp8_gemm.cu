// The native FP8 GEMM for more than 4 tokens, in the order of fp8_blocks.cuh. A block takes up to 128 weight rows by a
// tile of tokens, with both operands in shared memory. While one warpgroup scales and adds a block of columns on the
// CUDA cores, the other has the tensor cores.
#include "backend/cuda/gemm/gemv_ring.cuh"
#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/gemm/native/fp8_blocks.cuh"
#include "backend/cuda/gemm/wgmma_consumer.cuh"

namespace lockstep::cuda {
namespace {

// Small tiles have one producer for weights and one for inputs, so that weights load while the quantiser still runs.
// The weights' own "full" barriers lie in the epilogue area, which small tiles do not use.
__device__ uint32_t weights_barrier(const GemmPipeline& pipeline, int stage) {
  return shared_address(pipeline.epilogue()) + 8 * stage;
}

// More requests than memory needs to stay busy would only delay the quantiser and the inputs.
__device__ void produce_weights(const GemmArgs& args, GemmPipeline& pipeline, int stage_blocks) {
  constexpr int kInFlightBytes = 40 << 10;
  const GemmPlan& plan = args.plan;
  const uint64_t policy = l2_policy(plan.token_tiles == 1);
  const int in_flight = plan.token_tiles == 1 ? ceil_div(kInFlightBytes, plan.weight_stage_bytes) : plan.stages;
  RingCursor oldest{max(plan.stages - in_flight, 0), 1};
  for (int index = blockIdx.x; index < plan.items; index += gridDim.x) {
    const GemmItem item(args, index);
    for (int block = 0; block < args.shape.k_tiles / 2; block += stage_blocks, pipeline.advance()) {
      const uint32_t full = weights_barrier(pipeline, pipeline.stage());
      barrier_wait(weights_barrier(pipeline, oldest.slot), oldest.parity);
      barrier_wait(pipeline.empty(pipeline.stage()), pipeline.parity() ^ 1);
      barrier_expect(full, plan.weight_stage_bytes);
      tma_load(shared_address(pipeline.weights()), args.weights, full, policy, 0, item.first_row_tile, block);
      oldest.advance(plan.stages);
    }
  }
}

__device__ void produce_inputs(const GemmArgs& args, GemmPipeline& pipeline, int stage_blocks) {
  prefetch_tensor_map(args.inputs);
  wait_for_previous_kernel();
  allow_next_kernel();
  for (int index = blockIdx.x; index < args.plan.items; index += gridDim.x) {
    const GemmItem item(args, index);
    for (int block = 0; block < args.shape.k_tiles / 2; block += stage_blocks, pipeline.advance()) {
      barrier_wait(pipeline.empty(pipeline.stage()), pipeline.parity() ^ 1);
      barrier_expect(pipeline.full(), args.plan.input_stage_bytes);
      tma_load(pipeline.inputs(), args.inputs, pipeline.full(), 0, item.first_token, block, 0);
    }
  }
}

template <int kTileTokens>
struct Fp8Tile {
  static constexpr int kTokens = kTileTokens;
  static constexpr int kBlocks = fp8_stage_blocks(kTokens);
  // The registers hold a second set of sums for no more tokens than this.
  static constexpr int kPart = kTokens < 128 ? kTokens : 128;

  __device__ static void multiply_stage(GemmPipeline& pipeline, uint32_t weights, int block_units, uint32_t inputs,
                                        const BlockScales& scales, int block, float (&total)[kTokens / 2]) {
    BlockScale scale[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) scale[b] = scales.at(block + b);
    if (kTokens <= kWgmmaSmallTokens) barrier_wait(weights_barrier(pipeline, pipeline.stage()), pipeline.parity());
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

  __device__ static void multiply(const GemmArgs& args, GemmPipeline& pipeline, const GemmItem& item, int warp,
                                  float (&total)[kTokens / 2]) {
    constexpr int kInputUnits = kBlocks * kTokens * kFp8BlockCols / 16;
    const int blocks = args.shape.k_tiles / 2;
    const int block_units =
        (kTokens > kWgmmaSmallTokens ? kWgmmaRowTiles : args.plan.block_row_tiles) * kFp8BlockBytes / 16;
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

  __device__ static bool is_staged(const GemmArgs& args) {
    return kTokens > kWgmmaSmallTokens && args.plan.epilogue_bytes > 0;
  }

  __device__ static void store(const GemmArgs& args, const GemmItem& item, const float (&sums)[kTokens / 2],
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
__global__ void __launch_bounds__(320, 2) small_fp8_gemm(const __grid_constant__ GemmArgs args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int consumers = round_up(args.plan.block_row_tiles, 4);
  GemmPipeline pipeline(args, shared);
  if (threadIdx.x < args.plan.stages) barrier_init(weights_barrier(pipeline, threadIdx.x), 1);
  pipeline.initialize(consumers);
  if (warp < consumers) {
    consume_tiles<Fp8Tile<kTokens>>(args, pipeline, warp);
  } else if (threadIdx.x == 32 * kWgmmaRowTiles) {
    produce_weights(args, pipeline, fp8_stage_blocks(kTokens));
  } else if (threadIdx.x == 32 * (kWgmmaRowTiles + 1)) {
    produce_inputs(args, pipeline, fp8_stage_blocks(kTokens));
  }
}

template <int kTokens>
__global__ void __launch_bounds__(384, 1) fp8_gemm(const __grid_constant__ GemmArgs args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  GemmPipeline pipeline(args, shared);
  pipeline.initialize(kWgmmaRowTiles);
  if (warp >= kWgmmaRowTiles) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x != 32 * kWgmmaRowTiles) return;
    pipeline.produce_at(args.shape.k_tiles / 2, 1, [](const GemmItem& item, int block) {
      return int3{0, item.first_row_tile, block};
    });
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume_tiles<Fp8Tile<kTokens>>(args, pipeline, warp);
  }
}

}  // namespace

Kernel<GemmArgs> fp8_gemm_kernel(int tile_tokens) {
  switch (tile_tokens) {
    case 16:
      return {small_fp8_gemm<16>, kTma | kFp8Wgmma};
    case 32:
      return {small_fp8_gemm<32>, kTma | kFp8Wgmma};
    case 64:
      return {small_fp8_gemm<64>, kTma | kFp8Wgmma};
    case 128:
      return {fp8_gemm<128>, kTma | kFp8Wgmma};
    default:
      return {fp8_gemm<256>, kTma | kFp8Wgmma};
  }
}

}  // namespace lockstep::cuda
