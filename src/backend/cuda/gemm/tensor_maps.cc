#include "backend/cuda/gemm/tensor_maps.h"

#include <array>
#include <initializer_list>

#include "backend/cuda/gemm/gemv_plan.h"
#include "backend/cuda/gemm/wgmma/plan.h"
#include "backend/cuda/moe/tables.h"
#include "backend/cuda/runtime/handles.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

struct Axis {
  int64_t size;
  int64_t stride_bytes;  // unused on the first axis
  int box;
};

CUtensorMap encode(CUtensorMapDataType type, const void* data, CUtensorMapSwizzle swizzle,
                   std::initializer_list<Axis> axes) {
  static auto* const encoder = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box{};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const Axis& axis : axes) {
    sizes.at(rank) = axis.size;
    strides.at(rank) = axis.stride_bytes;
    box.at(rank++) = axis.box;
  }
  CUtensorMap map{};
  const CUresult status = encoder(&map, type, rank, const_cast<void*>(data), sizes.data(), &strides[1], box.data(),
                                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("the GPU driver refused a tensor map with error {}", static_cast<int>(status));
  return map;
}

// A stage is [k-slice][row tile], so that wgmma finds each eight rows of native FP8 at one stride.
CUtensorMap k_slices_map(const uint8_t* weights, const GemmShape& shape, int row_tiles, int stage_slices) {
  const int tiles = shape.packing == Packing::kNativeFp8 ? 2 : 1;
  const int slices = shape.k_tiles / tiles;
  const int bytes = tiles * weight_tile_bytes(shape.packing);
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT64, weights, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{bytes / 8, 0, bytes / 8},
                 {shape.row_tiles, int64_t{slices} * bytes, row_tiles},
                 {slices, bytes, stage_slices}});
}

}  // namespace

CUtensorMap weights_map(const uint8_t* weights, const GemmShape& shape, const GemvPlan& plan) {
  if (shape.packing == Packing::kNativeFp8)
    return k_slices_map(weights, shape, plan.block_row_tiles, plan.stage_blocks);
  const int bytes = weight_tile_bytes(shape.packing);
  const int64_t row_tile_bytes = int64_t{shape.k_tiles} * bytes;
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT64, weights, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{row_tile_bytes / shape.k_parts / 8, 0, plan.step_units},
                 {shape.k_parts, row_tile_bytes / shape.k_parts, plan.block_parts},
                 {shape.row_tiles, row_tile_bytes, plan.block_row_tiles * plan.traders}});
}

// A part that ends in half a stage is padded with zeros, like its weights.
CUtensorMap inputs_map(const Bf16* rows, int stride, int tokens, const GemmShape& shape, const GemvPlan& plan) {
  constexpr int64_t kTileRowBytes = kTileCols * sizeof(Bf16);
  const int part_tiles = shape.k_tiles / shape.k_parts;
  return encode(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rows, CU_TENSOR_MAP_SWIZZLE_128B,
                {{kTileCols, 0, kTileCols},
                 {tokens, int64_t{2} * stride, plan.input_rows},
                 {part_tiles, kTileRowBytes, mma_stage_tiles(shape.packing)},
                 {shape.k_parts, part_tiles * kTileRowBytes, plan.block_parts}});
}

// A box is what load_operand asks for: a stage, or half of one that is shared.
CUtensorMap weights_map(const uint8_t* weights, const GemmShape& shape, const WgmmaTile& tile) {
  const int slices = stage_slices(shape.packing == Packing::kNativeFp8, tile.groups, tile.tokens);
  const int row_tiles = tile.groups * kGroupRowTiles;
  if (slices > 1) return k_slices_map(weights, shape, row_tiles, slices / tile.cluster_tokens());
  return k_slices_map(weights, shape, row_tiles / tile.cluster_tokens(), 1);
}

CUtensorMap inputs_map(const void* rows, int stride, int tokens, const GemmShape& shape, const WgmmaTile& tile) {
  const bool is_fp8 = shape.packing == Packing::kNativeFp8;
  const int slices = stage_slices(is_fp8, tile.groups, tile.tokens);
  return encode(
      CU_TENSOR_MAP_DATA_TYPE_UINT8, rows, CU_TENSOR_MAP_SWIZZLE_128B,
      {{kSliceBytes, 0, kSliceBytes},
       {tokens, is_fp8 ? stride : int64_t{2} * stride, slices > 1 ? tile.tokens : tile.tokens / tile.cluster_rows()},
       {shape.k_tiles / (is_fp8 ? 2 : 1), kSliceBytes, slices > 1 ? slices / tile.cluster_rows() : 1}});
}

CUtensorMap paged_rows_map(const uint8_t* first, int width, int page_rows, int pages, int64_t page_bytes,
                           int box_rows) {
  return encode(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, first, CU_TENSOR_MAP_SWIZZLE_128B,
                {{width, 0, 64}, {page_rows, int64_t{2} * width, box_rows}, {pages, page_bytes, 1}});
}

CUtensorMap outputs_map(const GemmTask& args, int box_tokens) {
  const bool gated = args.epilogue == Epilogue::kGated;
  return encode(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, args.out,
                gated ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                {{args.outputs, 0, gated ? 32 : 64}, {args.tokens, int64_t{2} * args.out_stride, box_tokens}});
}

CUtensorMap experts_map(const uint8_t* weights, const GemmShape& shape, int piece_bytes, int row_tiles) {
  const int row_tile_bytes = shape.k_tiles * weight_tile_bytes(shape.packing);
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT64, weights, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{piece_bytes / 8, 0, piece_bytes / 8},
                 {shape.row_tiles, row_tile_bytes, row_tiles},
                 {ceil_div(row_tile_bytes, piece_bytes), piece_bytes, 1},
                 {kPlaceLimit, kPlaceBytes, 1}});
}

}  // namespace lockstep::cuda
