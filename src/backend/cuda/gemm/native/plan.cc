#include "backend/cuda/gemm/native/plan.h"

#include "base/integers.h"

namespace lockstep::cuda {

GemmPlan plan_block_scaled_gemm(const GemmShape& shape, int tokens) {
  GemmPlan plan{.tile_tokens = tokens <= 8 ? 8 : kBlockScaledTokens, .block_row_tiles = kMaxKParts / shape.k_parts};
  plan.token_tiles = ceil_div(tokens, plan.tile_tokens);
  plan.row_blocks = ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.items = plan.token_tiles * plan.row_blocks;
  plan.blocks = plan.items;
  plan.threads = 32 * plan.block_row_tiles * shape.k_parts;
  plan.shared_bytes = shape.k_parts > 1 ? plan.threads / 32 * kTileRows * plan.tile_tokens * 4 : 0;
  return plan;
}

}  // namespace lockstep::cuda
