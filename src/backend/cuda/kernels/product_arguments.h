// Products of rows and packed matrices.
#pragma once

#include <cuda.h>

#include "backend/cuda/kernels/arguments.h"
#include "backend/cuda/plan/expert_tables.h"
#include "backend/cuda/plan/product_plan.h"

namespace lockstep::cuda {

// The parts of one matrix that differ in packing are separate launches, which for few tokens run side by side.
enum class Overlap : uint8_t {
  kNone,
  kLeads,    // lets the next kernel start only once its own inputs are ready
  kFollows,  // so needs no wait for them, and waits for its leader before it ends
};

// For a product with an expert for each tile of tokens. The kernel before it writes both.
struct ProductGroups {
  const ExpertTile* tiles = nullptr;
  const int32_t* count = nullptr;
};

struct ProductArgs {
  CUtensorMap weights;
  CUtensorMap inputs;
  CUtensorMap staged_out;  // the wide kernel's BF16 output
  uint64_t* stamp = nullptr;
  uint64_t* trace = nullptr;  // TUNING
  const RowTerms* row_terms = nullptr;  // padded to a whole block of row tiles
  TokenScales token_scales;
  Finish finish = Finish::kActivation;
  Overlap overlap = Overlap::kNone;
  void* out = nullptr;
  int out_stride = 0;
  int outputs = 0;
  float* stream = nullptr;
  const float* norm_weight = nullptr;
  float* square_sums = nullptr;
  int tokens = 0;
  ProductGroups groups;
  ProductShape shape;
  ProductPlan plan;
};

Kernel<ProductArgs> narrow_product_kernel(Packing packing, int tile_tokens);
Kernel<ProductArgs> wide_product_kernel(Packing packing, int tile_tokens);

}  // namespace lockstep::cuda
