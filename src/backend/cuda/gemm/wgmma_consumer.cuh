// The consumer warps of both wgmma GEMMs: the loop over work items, and the epilogue. BF16 results are transposed into
// shared memory and stored by TMA. FP32 results go straight from the registers.
#pragma once

#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/gemm/pipeline.cuh"

namespace lockstep::cuda {

// Turns the warp's sums into [token][output] rows of BF16, swizzled as the output tensor map expects.
template <int kTokens, bool kGated>
__device__ void stage_activations(uint32_t staging, const float (&sums)[kTokens / 2], const RowTerms (&terms)[2],
                                  const float* scales, const GateCurve& gate, int warp, int lane) {
#pragma unroll
  for (int j = 0; j < kTokens / 8; j += 2) {
    uint32_t pairs[2][2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float2 scale = *reinterpret_cast<const float2*>(scales + 8 * (j + n) + lane % 4 * 2);
      float v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] = scale_and_bias(sums[4 * (j + n) + i], terms[i / 2], i % 2 ? scale.y : scale.x);
      pairs[n][0] =
          kGated ? pack_bf16(apply_gate(v[0], v[2], gate), apply_gate(v[1], v[3], gate)) : pack_bf16(v[0], v[1]);
      pairs[n][1] = pack_bf16(v[2], v[3]);
    }
    const int token = 8 * j + lane % 16;
    if constexpr (kGated) {
      store_matrices_transposed(staging + token * 64 + (warp ^ lane / 2 % 4) * 16, pairs[0][0], pairs[1][0]);
    } else {
      store_matrices_transposed(staging + token * 128 + (2 * warp ^ lane % 8) * 16, pairs[0][0], pairs[1][0]);
      store_matrices_transposed(staging + token * 128 + (2 * warp + 1 ^ lane % 8) * 16, pairs[0][1], pairs[1][1]);
    }
  }
}

// `Tile` supplies kTokens, multiply(), is_staged(), and store() for results that are not staged for TMA.
template <class Tile>
__device__ void consume_tiles(const GemmArgs& args, GemmPipeline& pipeline, int warp) {
  constexpr int kTokens = Tile::kTokens;
  const GemmPlan& plan = args.plan;
  const int lane = threadIdx.x % 32;
  const int group = warp / 4;
  const int member = threadIdx.x % 128;
  const uint32_t staging = shared_address(pipeline.epilogue()) + group * (plan.epilogue_bytes / 2);
  float* scales = pipeline.token_scales() + group * 256;
  wait_for_previous_kernel(args.stamp);
  const int items = GemmItem::count(args);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const GemmItem item(args, index);
    // The barrier that ended the previous tile makes the scales free to overwrite.
    for (int i = member; i < kTokens; i += 128) {
      const bool scaled = args.token_scales.ready != nullptr && item.first_token + i < item.end_token;
      scales[i] = scaled ? args.token_scales.ready[item.first_token + i] : 1.0F;
    }
    const int row = min(item.first_row_tile + warp, args.shape.row_tiles - 1) * kTileRows + lane / 4;
    const RowTerms* own_terms = terms_at(args.row_terms, item.place) + row;
    prefetch_line(own_terms);
    float sums[kTokens / 2];
    Tile::multiply(args, pipeline, item, warp, sums);

    const RowTerms terms[2] = {own_terms[0], own_terms[8]};
    if (member < 32) wait_for_tma_store_reads();
    sync_threads(1 + group, 128);
    const bool gated = args.epilogue == Epilogue::kGated;
    const bool staged = Tile::is_staged(args);
    if (staged && gated) {
      stage_activations<kTokens, true>(staging, sums, terms, scales, args.gate, warp % 4, lane);
    } else if (staged) {
      stage_activations<kTokens, false>(staging, sums, terms, scales, args.gate, warp % 4, lane);
    } else {
      Tile::store(args, item, sums, terms, scales, warp);
    }
    fence_async_proxy();
    sync_threads(1 + group, 128);
    const int column = (item.first_row_tile + 4 * group) * (gated ? 8 : 16);
    const int piece = member * plan.store_tokens;
    if (staged && item.first_token + piece < item.end_token && column < args.outputs) {
      tma_store(args.staged_out, staging + piece * (gated ? 64 : 128), column, item.first_token + piece);
    }
  }
  if (member < 32) wait_for_tma_stores();
}

}  // namespace lockstep::cuda
