// Fills the residual, a block for each row, with no sums. `embed` dequantises a row of a packed matrix, so that a tied
// head and its embeddings are stored once; only the lanes that hold that row of a weight tile work. `native_embed` does
// so for native packings, and `place_embeddings` copies rows that the step brought along.
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/weights/tiles.cuh"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

template <class WeightTile>
__global__ void embed(const __grid_constant__ EmbedArgs args) {
  wait_then_allow_next(args.stamp);
  const TokenId named = args.tokens[blockIdx.x];
  const TokenId token = named >= 0 ? named : args.drawn[-1 - named];
  const int lane = threadIdx.x % 32;
  if (lane / 4 != token % 8) return;
  const bool lower = token % kTileRows >= 8;
  const float scale = args.row_terms[token].scale;
  for (int index = threadIdx.x / 32; index < args.k_tiles; index += blockDim.x / 32) {
    WeightTile tile;
    tile.load(args.weight_tiles + (int64_t{token / kTileRows} * args.k_tiles + index) * WeightTile::kBytes, lane);
    float* out = args.residual + (int64_t{blockIdx.x} * args.k_tiles + index) * kTileCols + lane % 4 * 2;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t fragment[4];
      tile.expand(step, fragment);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t pair = lower ? fragment[2 * half + 1] : fragment[2 * half];
        *reinterpret_cast<float2*>(out + 16 * step + 8 * half) = {low_bf16(pair) * scale, high_bf16(pair) * scale};
      }
    }
  }
}

__device__ float read_weight(const NativeEmbedArgs& args, int row_tile, int row, int column) {
  const int64_t first_tile = int64_t{row_tile} * args.k_tiles;
  const uint8_t* tile = args.weight_tiles + first_tile * weight_tile_bytes(args.packing);
  if (args.packing == Packing::kNativeFp8) {
    const BlockScale scale = args.block_scales[first_tile / 2 + column / kFp8BlockCols];
    return e4m3_to_float(tile[fp8_offset(row, column)]) * (row < 8 ? scale.upper : scale.lower);
  }
  const uint8_t* weight_tile = tile + column / kTileCols * Nvfp4Weights::kBytes;
  return e2m1_to_float(weight_tile[Nvfp4Weights::code_offset(row, column % kTileCols)] >> column % 2 * 4) *
         e4m3_to_float(weight_tile[Nvfp4Weights::scale_offset(row, column % kTileCols)]);
}

__global__ void native_embed(const __grid_constant__ NativeEmbedArgs args) {
  wait_then_allow_next(args.stamp);
  const TokenId named = args.tokens[blockIdx.x];
  const TokenId token = named >= 0 ? named : args.drawn[-1 - named];
  for (int column = threadIdx.x; column < args.columns; column += blockDim.x) {
    args.residual[int64_t{blockIdx.x} * args.columns + column] =
        read_weight(args, token / kTileRows, token % kTileRows, column) * args.row_terms[token].scale;
  }
}

__global__ void place_embeddings(const __grid_constant__ PlaceArgs args) {
  const auto* from = reinterpret_cast<const float4*>(args.embeddings + int64_t{blockIdx.x} * args.stride);
  auto* to = reinterpret_cast<float4*>(args.residual + int64_t{args.rows[blockIdx.x]} * args.width);
  wait_then_allow_next(args.stamp);
  // The host rewrites this memory between steps, so no cached copy of it may serve.
  for (int i = threadIdx.x; i < args.width / 4; i += blockDim.x) to[i] = __ldcv(from + i);
}

}  // namespace

Kernel<EmbedArgs> embed_kernel(Packing packing) {
  return visit_weight_tile(packing,
                           []<class WeightTile>(WeightTile) -> Kernel<EmbedArgs> { return embed<WeightTile>; });
}

Kernel<PlaceArgs> place_embeddings_kernel() { return place_embeddings; }
Kernel<NativeEmbedArgs> native_embed_kernel() { return native_embed; }

}  // namespace lockstep::cuda
