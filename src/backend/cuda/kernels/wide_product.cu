// Products for many tokens on Hopper. Two warpgroups expand 64 weight rows each into registers and run them through
// wgmma against a tile of tokens, in the same k16 steps and segments as the narrow kernel.
#include "backend/cuda/kernels/product_pipeline.cuh"
#include "backend/cuda/kernels/slabs.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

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
      for (int i = 0; i < 4; ++i) v[i] = finish_product(sums[4 * (j + n) + i], terms[i / 2], i % 2 ? scale.y : scale.x);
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

template <class Slab, int kTokens>
__device__ void consume(const ProductArgs& args, ProductPipeline& pipeline, int warp) {
  const ProductPlan& plan = args.plan;
  const int lane = threadIdx.x % 32;
  const int group = warp / 4;
  const int member = threadIdx.x % 128;
  const uint32_t staging = shared_address(pipeline.epilogue()) + group * (plan.epilogue_bytes / 2);
  float* scales = pipeline.token_scales() + group * 256;
  wait_for_previous_kernel(args.stamp);
  const int items = ProductItem::count(args);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const ProductItem item(args, index);
    // The barrier that ended the previous tile makes the scales free to overwrite.
    for (int i = member; i < kTokens; i += 128) {
      const bool scaled = args.token_scales.ready != nullptr && item.first_token + i < item.end_token;
      scales[i] = scaled ? args.token_scales.ready[item.first_token + i] : 1.0F;
    }
    const int row = (item.first_row_tile + warp) * kSlabRows + lane / 4;
    const RowTerms* own_terms = terms_at(args.row_terms, item.place) + row;
    prefetch_line(own_terms);
    float sums[kTokens / 2];
    multiply_tile<Slab, kTokens>(pipeline, args.shape.segments / plan.splits, args.shape.slabs / args.shape.segments,
                                 warp, lane, sums);

    const RowTerms terms[2] = {own_terms[0], own_terms[8]};
    if (member < 32) wait_for_tma_store_reads();
    sync_threads(1 + group, 128);
    const bool gated = args.finish == Finish::kGated;
    const bool staged = gated || args.finish == Finish::kActivation;
    if (gated) {
      stage_activations<kTokens, true>(staging, sums, terms, scales, args.gate, warp % 4, lane);
    } else if (staged) {
      stage_activations<kTokens, false>(staging, sums, terms, scales, args.gate, warp % 4, lane);
    } else {
      store_floats<kTokens>(args, item, sums, terms, scales, row, lane);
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
    consume<Slab, kTokens>(args, pipeline, warp);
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
