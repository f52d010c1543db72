// A thread block of the wgmma GEMMs. It is persistent, and takes tiles of 64 to 192 weight rows by 16 to 256 tokens.
// Its warps are the consumer warpgroups, and then the two producers of ring.cuh. BF16 results are transposed into
// shared memory and stored by TMA. FP32 results go straight from the registers.
//
// A `Loop` is a consumer warp's main loop. It has:
//   kIsFp8, kGroups, kTokens   the tile; a block may have fewer warpgroups than kGroups
//   Loop(args, shared, warp)
//   prepare(row_tile)          requests what the next tile needs besides the ring
//   multiply(sums)             runs that tile's stages
#pragma once

#include "backend/cuda/gemm/wgmma/results.cuh"
#include "backend/cuda/gemm/wgmma/ring.cuh"

namespace lockstep::cuda {

template <int kTokens>
__device__ void request_token_scales(const GemmTask& args, float* to, int first_token) {
#pragma unroll
  for (int i = threadIdx.x % 128; i < kTokens; i += 128) {
    if (args.token_scales.ready == nullptr) {
      to[i] = 1;
      continue;
    }
    const float* from = args.token_scales.ready + min(first_token + i, args.tokens - 1);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + i)), "l"(from) : "memory");
  }
  commit_async_copies();
}

template <class Loop>
__device__ void consume(const WgmmaArgs& args, uint8_t* shared, int warp) {
  constexpr int kTokens = Loop::kTokens;
  const WgmmaPlan& plan = args.plan;
  const int group = warp / 4;
  const uint32_t staged = shared_address(shared) + plan.stages * plan.stage_bytes + group * plan.staged_bytes;
  float* scales = reinterpret_cast<float*>(shared + plan.shared_bytes - kRingBarrierBytes) - (group + 1) * kTokens;
  const int lane = threadIdx.x % 32;
  const bool gated = args.epilogue == Epilogue::kGated;
  const bool stores = threadIdx.x % 128 == 0 && plan.staged_bytes > 0;
  const auto own_tile = [&](const TileCorner& corner) { return min(corner.row_tile + warp, args.shape.row_tiles - 1); };
  Loop loop(args, shared, warp);
  TileCorners corners(plan);
  const int tiles = corners.count();
  TileCorner corner = corners.at(0);
  loop.prepare(own_tile(corner));
  if (stores) prefetch_tensor_map(args.staged_out);
  // Without the wait, a fence drops what L1 holds of older token scales.
  args.runs_beside ? __threadfence() : wait_for_previous_kernel(args.stamp);
#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    // The barrier that ended the previous tile makes the scales free to overwrite.
    request_token_scales<kTokens>(args, scales, corner.token);
    const RowTerms* own_terms = args.row_terms + own_tile(corner) * kTileRows + lane / 4;
    const RowTerms terms[2] = {own_terms[0], own_terms[8]};
    float sums[kTokens / 2];
    loop.multiply(sums);

    const TileCorner done = corner;
    if (index + 1 < tiles) {
      corner = corners.at(index + 1);
      loop.prepare(own_tile(corner));
    }
    wait_for_async_copies();
    if (stores) wait_for_tma_store_reads();
    sync_threads(1 + group, 128);
    if (gated) {
      stage_activations<kTokens, true>(staged, sums, terms, scales, args.gate, warp % 4, lane);
    } else if (tile_only_stages(Loop::kIsFp8, kTokens) || plan.staged_bytes > 0) {
      stage_activations<kTokens, false>(staged, sums, terms, scales, args.gate, warp % 4, lane);
    } else if (Loop::kIsFp8 && args.epilogue == Epilogue::kActivation) {
      store_directly<kTokens, Bf16>(args, sums, terms, scales, done.row_tile + warp, done.token, 0);
    } else {
      store_directly<kTokens, float>(args, sums, terms, scales, done.row_tile + warp, done.token, done.split);
    }
    fence_async_proxy();
    sync_threads(1 + group, 128);
    const int column = (done.row_tile + group * kGroupRowTiles) * (gated ? 8 : kTileRows);
    if (stores && done.token < args.tokens && column < args.outputs) {
      tma_store(args.staged_out, staged, column, done.token);
    }
  }
  if (stores) wait_for_tma_store_reads();
  // In a profile, it then gets the time by which it outlasts the kernel beside it.
  if (args.runs_beside && blockIdx.x == 0) wait_for_previous_kernel(args.stamp);
}

template <class Loop>
inline constexpr bool kTradesRegisters = trades_registers(Loop::kIsFp8, Loop::kGroups, Loop::kTokens);

template <class Loop>
__global__ void __launch_bounds__(128 * Loop::kGroups + (kTradesRegisters<Loop> ? 128 : 64), 1)
    wgmma_gemm(const __grid_constant__ WgmmaArgs args) {
  constexpr int kSlices = stage_slices(Loop::kIsFp8, Loop::kGroups, Loop::kTokens);
  constexpr int kProducerRegisters = Loop::kGroups == 3 ? 32 : 24;
  constexpr int kConsumerRegisters = Loop::kGroups == 3 ? 160 : 240;
  extern __shared__ __align__(1024) uint8_t shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int producer = warp - 4 * args.plan.tile.groups;
  if (producer == 0) prefetch_tensor_map(args.weights);
  initialize_ring(args.plan, shared_address(shared), warp);
  if (producer >= 0) {
    if constexpr (kTradesRegisters<Loop>) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (threadIdx.x % 32 != 0) return;
    if (producer == 0) {
      produce_weights<kSlices>(args, shared_address(shared));
    } else if (producer == 1) {
      produce_inputs<kSlices>(args, shared_address(shared));
    }
  } else {
    if constexpr (kTradesRegisters<Loop>) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    consume<Loop>(args, shared, warp);
  }
}

}  // namespace lockstep::cuda
