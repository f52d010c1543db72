// TMA tensor maps. Packed weights are described as plain 8-byte units, since they already have their final layout.
#pragma once

#include "backend/cuda/gemm/arguments.h"

namespace lockstep::cuda {

struct GemvPlan;
struct WgmmaTile;

CUtensorMap weights_map(const uint8_t* weights, const GemmShape& shape, const GemvPlan& plan);
CUtensorMap inputs_map(const Bf16* rows, int stride, int tokens, const GemmShape& shape, const GemvPlan& plan);
CUtensorMap weights_map(const uint8_t* weights, const GemmShape& shape, const WgmmaTile& tile);
// `stride` counts values, which are FP8 for native FP8 weights and otherwise BF16.
CUtensorMap inputs_map(const void* rows, int stride, int tokens, const GemmShape& shape, const WgmmaTile& tile);
CUtensorMap outputs_map(const GemmTask& args, int box_tokens);
// [page, row, column] in BF16. A box is 64 columns of so many rows, swizzled.
CUtensorMap paged_rows_map(const uint8_t* first, int width, int page_rows, int pages, int64_t page_bytes, int box_rows);
// [place, piece, row tile, bytes] of an MoE layer's experts. A box is one piece of so many row tiles. A row tile's last
// piece may reach past its end.
CUtensorMap experts_map(const uint8_t* weights, const GemmShape& shape, int piece_bytes, int row_tiles);

}  // namespace lockstep::cuda
