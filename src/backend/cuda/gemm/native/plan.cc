#include "backend/cuda/gemm/native/plan.h"

#include "base/integers.h"

namespace lockstep::cuda {

BlockScaledPlan plan_block_scaled_gemm(const GemmShape& shape, int tokens) {
  BlockScaledPlan plan{.tile_tokens = tokens <= 8 ? 8 : kBlockScaledTokens,
                       .block_row_tiles = kMaxKParts / shape.k_parts};
  plan.token_tiles = ceil_div(tokens, plan.tile_tokens);
  plan.blocks = plan.token_tiles * ceil_div(shape.row_tiles, plan.block_row_tiles);
  plan.threads = 32 * plan.block_row_tiles * shape.k_parts;
  plan.shared_bytes = shape.k_parts > 1 ? plan.threads / 32 * kTileRows * plan.tile_tokens * 4 : 0;
  return plan;
}

}  // namespace lockstep::cuda
