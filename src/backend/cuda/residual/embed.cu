// Reads rows of a table that has a native packing, as a head with tied embeddings does.
#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/runtime/ptx.cuh"
#include "formats/scalars.h"

namespace lockstep::cuda {
namespace {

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

}  // namespace

Kernel<NativeEmbedArgs> native_embed_kernel() { return native_embed; }

}  // namespace lockstep::cuda
