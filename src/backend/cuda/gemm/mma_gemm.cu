// The GEMM for more than 16 tokens on GPUs without wgmma. A work item is up to 32 tokens by a few row tiles, and each
// warp runs one split-K part of one row tile through mma.sync. The warp of part 0 then adds the other parts in order,
// from shared memory. One more warp is the TMA producer of pipeline.cuh.
#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/gemm/pipeline.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kConsumerBarrier = 1;
constexpr int kFragments = kMmaMaxTokens / 8;

template <class WeightTile>
__device__ void multiply_part(GemmPipeline& pipeline, int steps, int tile_tokens, int warp, int k_part, int lane,
                              float (&sums)[kFragments][4]) {
  constexpr int kTiles = mma_stage_tiles(WeightTile::kPacking);
  uint32_t input_offsets[kTiles][kFragments];
#pragma unroll
  for (int s = 0; s < kTiles; ++s) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      // Lanes past the last token read it again; their sums are dropped.
      const int row = (k_part * kTiles + s) * tile_tokens + min(8 * f + lane % 8, tile_tokens - 1);
      input_offsets[s][f] = row * 128 + (lane / 8 ^ row % 8) * 16;
    }
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    pipeline.wait_until_full();
    WeightTile tiles[kTiles];
#pragma unroll
    for (int s = 0; s < kTiles; ++s) tiles[s].load(pipeline.weights() + (warp * kTiles + s) * WeightTile::kBytes, lane);
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      uint32_t weights[2][4];
      tiles[i / 2].expand(i % 2 * 2, weights[0]);
      tiles[i / 2].expand(i % 2 * 2 + 1, weights[1]);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        uint32_t inputs[4];
        load_matrices(inputs, pipeline.inputs() + (input_offsets[i / 2][f] ^ i % 2 * 64));
        mma_bf16(sums[f], weights[0], inputs[0], inputs[1]);
        mma_bf16(sums[f], weights[1], inputs[2], inputs[3]);
      }
    }
    barrier_arrive_after(__float_as_uint(sums[kFragments - 1][0]), pipeline.empty(pipeline.stage()));
  }
}

template <class WeightTile>
__global__ void __launch_bounds__(32 * (kMmaWarps + 1)) mma_gemm(const __grid_constant__ GemmArgs args) {
  constexpr int kTiles = mma_stage_tiles(WeightTile::kPacking);
  extern __shared__ __align__(1024) uint8_t shared[];
  const GemmPlan& plan = args.plan;
  const int k_parts = args.shape.k_parts;
  const int warps = plan.block_row_tiles * k_parts;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
  // TMA pads a split-K part that ends in half a stage with zeros, which change no sum.
  const int steps = ceil_div(args.shape.k_tiles / k_parts, kTiles);

  GemmPipeline pipeline(args, shared);
  pipeline.initialize(warps);
  if (warp == warps) {
    if (lane != 0) return;
    pipeline.produce(steps, kTiles, WeightTile::kBytes);
    return;
  }

  wait_for_previous_kernel(args.stamp);
  const int k_part = warp % k_parts;
  float4* partials = reinterpret_cast<float4*>(pipeline.epilogue()) + warp * kFragments * 32 + lane;
  int scaled_tokens = -1;
  const int items = GemmItem::count(args);
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const GemmItem item(args, index);
    const int end_token = item.end_token;
    const int row_tile = item.first_row_tile + warp / k_parts;
    const RowTerms* own_terms =
        terms_at(args.row_terms, item.place) + min(row_tile, args.shape.row_tiles - 1) * kTileRows + lane / 4;
    const RowTerms terms[2] = {own_terms[0], own_terms[8]};
    if (scaled_tokens != item.first_token) {
      scaled_tokens = item.first_token;
      for (int token = item.first_token + warp; token < end_token; token += warps) {
        const float scale = token_scale(args.token_scales, token, lane);
        if (lane == 0) pipeline.token_scales()[token - item.first_token] = scale;
      }
    }

    float sums[kFragments][4] = {};
    multiply_part<WeightTile>(pipeline, steps, plan.tile_tokens, warp, k_part, lane, sums);

    if (k_part > 0) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) partials[32 * f] = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
    }
    sync_threads(kConsumerBarrier, 32 * warps);
    if (k_part == 0 && row_tile < args.shape.row_tiles) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        float4 total = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
        for (int s = 1; s < k_parts; ++s) total = total + partials[32 * (s * kFragments + f)];
        write_fragment(args, total, terms, row_tile, item.first_token + 8 * f, end_token,
                       pipeline.token_scales() + 8 * f);
      }
    }
    if (index + gridDim.x < items) sync_threads(kConsumerBarrier, 32 * warps);
  }
}

}  // namespace

Kernel<GemmArgs> mma_gemm_kernel(Packing packing) {
  return visit_weight_tile(packing, []<class WeightTile>(WeightTile) -> Kernel<GemmArgs> {
    return {mma_gemm<WeightTile>, kTma};
  });
}

}  // namespace lockstep::cuda
