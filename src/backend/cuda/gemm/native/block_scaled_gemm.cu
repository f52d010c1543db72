// NVFP4 weights by NVFP4 activations on the block-scaled mma, with both read straight from global memory. A warp runs
// one split-K part of one row tile in k64 steps, and the warp of part 0 adds the others in order.
//
// THE INSTRUCTION HAS NEVER RUN ON A CARD THAT HAS IT. On Hopper a stand-in takes the same registers, so that `lockstep
// check --instruction-set portable` covers everything around it.
#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/gemm/native/arguments.h"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM120_ALL

__device__ void mma_nvfp4(float (&d)[4], uint4 a, uint2 b, uint32_t a_scales, uint32_t b_scales) {
  asm("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, {%10}, {%12,%12}, {%11}, {%12,%12};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(a_scales), "r"(b_scales), "h"(uint16_t{0}));
}

#else

// A pair of the eight codes that a lane holds of one half of a row, whose scales lane 4g + `owner` supplies.
__device__ uint32_t expand_pair(uint32_t codes, int pair, int half, uint32_t scales, int owner) {
  const int lane = threadIdx.x % 32;
  const float scale = e4m3_to_float(__shfl_sync(kFullWarp, scales, owner, 4) >> 8 * (2 * half + lane % 4 / 2));
  return pack_bf16(e2m1_to_float(codes >> 8 * pair) * scale, e2m1_to_float(codes >> (8 * pair + 4)) * scale);
}

__device__ void mma_nvfp4(float (&d)[4], uint4 a, uint2 b, uint32_t a_scales, uint32_t b_scales) {
#pragma unroll 1
  for (int step = 0; step < 4; ++step) {
    const int half = step / 2;
    const int pair = step % 2 * 2;
    const uint32_t rows[2] = {half == 0 ? a.x : a.z, half == 0 ? a.y : a.w};
    const uint32_t token = half == 0 ? b.x : b.y;
    uint32_t weights[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) weights[r] = expand_pair(rows[r % 2], pair + r / 2, half, a_scales, r % 2);
    mma_bf16(d, weights, expand_pair(token, pair, half, b_scales, 0), expand_pair(token, pair + 1, half, b_scales, 0));
  }
}

#endif

template <class Word>
__device__ Word load_word(const uint8_t* from) {
  return *reinterpret_cast<const Word*>(from);
}

template <int kFragments>
__device__ void multiply_part(const BlockScaledArgs& args, int row_tile, int k_part, int first_token,
                              float (&sums)[kFragments][4]) {
  constexpr int kUnroll = kFragments == 1 ? 8 : 1;
  const int lane = threadIdx.x % 32;
  const int k_tiles = args.shape.k_tiles;
  const int steps = k_tiles / args.shape.k_parts;
  const uint8_t* weights = args.weights + (int64_t{row_tile} * k_tiles + k_part * steps) * Nvfp4Weights::kBytes;
#pragma unroll kUnroll
  for (int step = 0; step < steps; ++step, weights += Nvfp4Weights::kBytes) {
    const auto codes = load_word<uint4>(weights + Nvfp4Weights::lane_codes(lane));
    const auto scales = load_word<uint32_t>(weights + Nvfp4Weights::lane_scales(lane));
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      // Fragments past the last token read it again; their sums are dropped.
      const int64_t token_tile = min(first_token + 8 * f, args.tokens - 1) / 8;
      const uint8_t* inputs = args.inputs + (token_tile * k_tiles + k_part * steps + step) * Nvfp4Inputs::kBytes;
      mma_nvfp4(sums[f], codes, load_word<uint2>(inputs + Nvfp4Inputs::lane_codes(lane)), scales,
                load_word<uint32_t>(inputs + Nvfp4Inputs::lane_scales(lane)));
    }
  }
}

template <int kFragments>
__global__ void __launch_bounds__(32 * kMaxKParts) block_scaled_gemm(const __grid_constant__ BlockScaledArgs args) {
  extern __shared__ float4 part_sums[];
  const int k_parts = args.shape.k_parts;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int k_part = warp % k_parts;
  const int row_tile = blockIdx.x / args.plan.token_tiles * args.plan.block_row_tiles + warp / k_parts;
  const int first_token = blockIdx.x % args.plan.token_tiles * 8 * kFragments;
  const bool has_rows = row_tile < args.shape.row_tiles;
  wait_then_allow_next(args.stamp);
  float sums[kFragments][4] = {};
  if (has_rows) multiply_part(args, row_tile, k_part, first_token, sums);
  float4* partials = part_sums + warp * kFragments * 32 + lane;
  if (k_part > 0) {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) partials[32 * f] = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
  }
  __syncthreads();
  if (k_part > 0 || !has_rows) return;
  const RowTerms* own_terms = args.row_terms + row_tile * kTileRows + lane / 4;
  const RowTerms terms[2] = {own_terms[0], own_terms[8]};
#pragma unroll
  for (int f = 0; f < kFragments; ++f) {
    float4 total = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
    for (int s = 1; s < k_parts; ++s) total = total + partials[32 * (s * kFragments + f)];
    const int token = first_token + 8 * f;
    write_fragment(args, total, terms, row_tile, token, args.tokens, args.token_scales.ready + token);
  }
}

}  // namespace

Kernel<BlockScaledArgs> block_scaled_kernel(int tile_tokens) {
  return {tile_tokens == 8 ? block_scaled_gemm<1> : block_scaled_gemm<kBlockScaledTokens / 8>, kBlockScaledMma};
}

}  // namespace lockstep::cuda
