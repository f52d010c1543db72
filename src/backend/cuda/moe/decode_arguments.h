// The arguments of the MoE decode kernels.
#pragma once

#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/moe/decode.h"
#include "backend/cuda/moe/decode_plan.h"

namespace lockstep::cuda {

struct ExpertMatrix {
  const uint8_t* weight_tiles = nullptr;  // at place 0, like the next two
  const RowTerms* row_terms = nullptr;
  const BlockScale* block_scales = nullptr;
  GemmShape shape;
  int row_tile_bytes = 0;
  int part_tiles = 0;
  int part_bytes = 0;
  int piece_bytes = 0;
  int inputs = 0;
  int outputs = 0;
};

// The buffer of exchange.cuh. It starts as zeros, and all layers may share it.
struct ExpertExchange {
  uint32_t* tickets = nullptr;
  uint8_t* halves = nullptr;
  int half_bytes = 0;
};

struct MoeDecodeArgs : MoeDecodeRows {
  uint64_t* stamp = nullptr;
  Routing routing;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array
  ExpertMatrix router[2];  // its submatrices
  ExpertMatrix up[2];      // routed, then shared; one that is absent has no rows
  ExpertMatrix down[2];
  // NOLINTEND(modernize-avoid-c-arrays)
  int places_per_expert = 0;
  GateCurve gate;
  ExpertExchange exchange;
  ExpertSchedule plan;
  int first_token = 0;
  int hidden = 0;
};

// The grid is (plan.blocks, tokens), and all of a token's blocks must be resident at once.
Kernel<MoeDecodeArgs> moe_decode_kernel(PackingSet experts, PackingSet router);
Kernel<MoeDecodeArgs> fp8_moe_decode_kernel();

}  // namespace lockstep::cuda
