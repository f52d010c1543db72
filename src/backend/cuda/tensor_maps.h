// Descriptions of a product's operands for the tensor memory accelerator.
#pragma once

#include "backend/cuda/kernels/product_arguments.h"

namespace lockstep::cuda {

CUtensorMap weights_map(const uint8_t* slabs, const ProductShape& shape, const LinkPlan& plan);
CUtensorMap weights_map(const uint8_t* slabs, const ProductShape& shape, const ProductPlan& plan);
CUtensorMap inputs_map(const Bf16* rows, int stride, int tokens, const ProductShape& shape, const ProductPlan& plan);
CUtensorMap outputs_map(const ProductArgs& args);

}  // namespace lockstep::cuda
