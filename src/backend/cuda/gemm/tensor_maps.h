// Descriptions of operands for the tensor memory accelerator.
#pragma once

#include "backend/cuda/gemm/arguments.h"

namespace lockstep::cuda {

CUtensorMap weights_map(const uint8_t* slabs, const ProductShape& shape, const LinkPlan& plan);
CUtensorMap weights_map(const uint8_t* slabs, const ProductShape& shape, const ProductPlan& plan);
CUtensorMap inputs_map(const Bf16* rows, int stride, int tokens, const ProductShape& shape, const ProductPlan& plan);
CUtensorMap outputs_map(const ProductArgs& args);
// [page, row, column] in BF16. A box is 64 columns of so many rows, swizzled.
CUtensorMap paged_rows_map(const uint8_t* first, int width, int page_rows, int pages, int64_t page_bytes, int box_rows);

}  // namespace lockstep::cuda
