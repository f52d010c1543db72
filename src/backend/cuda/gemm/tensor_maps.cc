#include "backend/cuda/gemm/tensor_maps.h"

#include <array>
#include <initializer_list>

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

// The mma.sync kernel loads all split-K parts side by side. The wgmma kernel walks them one after another.
int parallel_k_parts(const GemmShape& shape, const GemmPlan& plan) {
  return plan.kernel == GemmKernel::kMma ? shape.k_parts : 1;
}

int stage_tiles(const GemmShape& shape, const GemmPlan& plan) {
  return plan.kernel == GemmKernel::kMma ? mma_stage_tiles(shape.packing) : 1;
}

CUtensorMap k_parts_map(const uint8_t* weights, const GemmShape& shape, int k_parts, int stage_tiles, int row_tiles) {
  const int bytes = weight_tile_bytes(shape.packing);
  const int64_t row_tile_bytes = int64_t{shape.k_tiles} * bytes;
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT64, weights, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{row_tile_bytes / k_parts / 8, 0, stage_tiles * bytes / 8},
                 {k_parts, row_tile_bytes / k_parts, k_parts},
                 {shape.row_tiles, row_tile_bytes, row_tiles}});
}

// A stage is [block of 128 columns][row tile], so that wgmma finds each eight rows at one stride.
CUtensorMap fp8_blocks_map(const uint8_t* weights, const GemmShape& shape, int row_tiles, int stage_blocks) {
  const int blocks = shape.k_tiles / 2;
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT64, weights, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{kFp8BlockBytes / 8, 0, kFp8BlockBytes / 8},
                 {shape.row_tiles, int64_t{blocks} * kFp8BlockBytes, row_tiles},
                 {blocks, kFp8BlockBytes, stage_blocks}});
}

}  // namespace

CUtensorMap weights_map(const uint8_t* weights, const GemmShape& shape, const GemvPlan& plan) {
  if (shape.packing == Packing::kNativeFp8)
    return fp8_blocks_map(weights, shape, plan.block_row_tiles, plan.stage_blocks);
  return k_parts_map(weights, shape, shape.k_parts, mma_stage_tiles(shape.packing), plan.block_row_tiles);
}

CUtensorMap weights_map(const uint8_t* weights, const GemmShape& shape, const GemmPlan& plan) {
  if (shape.packing == Packing::kNativeFp8) {
    return fp8_blocks_map(weights, shape, plan.block_row_tiles, fp8_stage_blocks(plan.tile_tokens));
  }
  if (plan.items > 0) {
    return k_parts_map(weights, shape, parallel_k_parts(shape, plan), stage_tiles(shape, plan), plan.block_row_tiles);
  }
  // In a grouped GEMM the last axis is the expert's place.
  const int bytes = weight_tile_bytes(shape.packing);
  const int64_t row_tile_bytes = int64_t{shape.k_tiles} * bytes;
  return encode(CU_TENSOR_MAP_DATA_TYPE_UINT64, weights, CU_TENSOR_MAP_SWIZZLE_NONE,
                {{row_tile_bytes / 8, 0, stage_tiles(shape, plan) * bytes / 8},
                 {shape.row_tiles, row_tile_bytes, plan.block_row_tiles},
                 {kPlaceLimit, kPlaceBytes, 1}});
}

CUtensorMap inputs_map(const Bf16* rows, int stride, int tokens, const GemmShape& shape, const GemmPlan& plan) {
  if (shape.packing == Packing::kNativeFp8) {
    return encode(CU_TENSOR_MAP_DATA_TYPE_UINT8, rows, CU_TENSOR_MAP_SWIZZLE_128B,
                  {{kFp8BlockCols, 0, kFp8BlockCols},
                   {tokens, stride, plan.tile_tokens},
                   {shape.k_tiles / 2, kFp8BlockCols, fp8_stage_blocks(plan.tile_tokens)},
                   {1, stride, 1}});
  }
  constexpr int64_t kTileRowBytes = kTileCols * sizeof(Bf16);
  const int k_parts = parallel_k_parts(shape, plan);
  return encode(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, rows, CU_TENSOR_MAP_SWIZZLE_128B,
                {{kTileCols, 0, kTileCols},
                 {tokens, int64_t{2} * stride, plan.tile_tokens},
                 {shape.k_tiles / k_parts, kTileRowBytes, stage_tiles(shape, plan)},
                 {k_parts, shape.k_tiles / k_parts * kTileRowBytes, k_parts}});
}

CUtensorMap paged_rows_map(const uint8_t* first, int width, int page_rows, int pages, int64_t page_bytes,
                           int box_rows) {
  return encode(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, first, CU_TENSOR_MAP_SWIZZLE_128B,
                {{width, 0, 64}, {page_rows, int64_t{2} * width, box_rows}, {pages, page_bytes, 1}});
}

CUtensorMap outputs_map(const GemmArgs& args) {
  const bool gated = args.epilogue == Epilogue::kGated;
  return encode(
      CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, args.out, gated ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      {{args.outputs, 0, gated ? 32 : 64}, {args.tokens, int64_t{2} * args.out_stride, args.plan.store_tokens}});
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
