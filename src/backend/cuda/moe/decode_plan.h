// How the blocks and warps of decode_layer.cuh share out an MoE layer. A run is adjacent row tiles that one warp
// multiplies.
#pragma once

#include <span>

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/moe/plan.h"

namespace lockstep::cuda {

inline constexpr int kMaxRingPieces = 6;
inline constexpr int kMostExpertWarps = 24;
// A barrier for each slot of a warp's three rings.
inline constexpr int kWarpBarrierBytes = 8 * 3 * kMaxRingPieces;
// The exchange buffer begins with the counter of exchange.cuh.
inline constexpr int kTicketBytes = 256;

// A piece is the weight tiles in one slot of a warp's ring.
LOCKSTEP_HOST_DEVICE constexpr int ring_piece_tiles(Packing packing) {
  return weight_tile_bytes(packing) < 1024 ? 4 : 2;
}
LOCKSTEP_HOST_DEVICE constexpr int ring_piece_bytes(Packing packing) {
  return ring_piece_tiles(packing) * weight_tile_bytes(packing);
}

// In each phase, every working warp has its own ring of `pieces` slots in shared memory.
struct ExpertRing {
  int offset = 0;
  int barriers_offset = 0;
  int first_warp = 0;
  int warps = 0;
  int pieces = 0;
  int piece_bytes = 0;

  int bytes() const { return warps * pieces * piece_bytes; }
};

struct alignas(16) MoeDecodeHeader {
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array
  float residuals[32];  // of the block's first columns, like the next
  float norm_weights[32];
  int unrequested[kMostExpertWarps];  // bytes of each warp's gate and up
  int places[kMaxActiveExperts + 1];
  float weights[kMaxActiveExperts + 1];
  // NOLINTEND(modernize-avoid-c-arrays)
  uint64_t down_may_start;  // an mbarrier
  int exchange_half;
  float token_scale;
  float routing_scale;
};

struct ExpertSchedule {
  int tokens = 0;  // in one launch
  int blocks = 0;  // for each token
  int warps = 0;
  int choices = 0;  // the shared expert is the last
  int logits = 0;   // how many, padded
  int keys = 0;     // as many or more: the routing keys, padded with zeros
  int inner_stride = 0;
  // Everything is sent to several places, and each block polls one. That spreads the polling over L2's slices.
  int copies = 0;
  int exchange_bytes = 0;  // of one copy for one token

  int router_items = 0;      // each is one split-K part of a row tile
  int lone_gate_item = 0;    // the first of the router's second submatrix
  int router_row_bytes = 0;  // of a warp's inputs
  int run_tiles = 0;         // of gate and up, which one warp takes
  int expert_runs = 0;       // in a routed expert
  int runs = 0;
  int output_stride = 0;   // of the choices' outputs for one column
  int down_tiles = 0;      // that a block takes of every choice
  int team_tiles = 0;      // of those, what one team takes, with a warp for each choice
  int team_units = 0;      // of 16 bytes, that a team receives of each inner row
  int prefetch_bytes = 0;  // of each choice's, while gate and up finish

  // Only for native FP8, whose warps multiply in whole warpgroups and each quantise their own inner row.
  int inner_blocks = 0;  // in the widest inner row
  int inner_scales_offset = 0;

  // Shared memory is [header | barriers | logits | keys | down's outputs | inner scales | input | gate and up's rings].
  // The router's inputs and rings, and later down's, lie at its end. Where they do not overlap gate and up's, the
  // shared expert starts before the router has ended, and down loads its weights before gate and up have ended.
  bool starts_shared_early = false;
  bool starts_down_early = false;
  int logits_offset = 0;
  int keys_offset = 0;
  int outputs_offset = 0;
  int inputs_offset = 0;
  int router_inputs_offset = 0;
  int inner_offset = 0;
  int inner_bytes = 0;
  ExpertRing router;
  ExpertRing up;
  ExpertRing down;
  int shared_bytes = 0;
};

// The matrices of a layer. Without a shared expert, its layout has no rows.
struct MoeDecodeWork {
  ExpertShape shape;
  std::span<const GemmShape> router;
  ExpertLayout routed;
  ExpertLayout shared;
};

// The tickets and two halves, in which each token has its logits and then its inner rows.
int64_t exchange_bytes(const ExpertShape& shape);

// No more than `resident_blocks` run, unless there are more tokens. A block's shared memory grows with its share of a
// token, so on a small GPU a launch may take fewer than `tokens`. Fails if even one token does not fit.
ExpertSchedule plan_moe_decode(const MoeDecodeWork& work, int tokens, int resident_blocks, const GpuFeatures& features);

// Fails on a layer that this GPU cannot run.
void check_shape(const ExpertsSource& source, int resident_blocks, const InputRule& rule);

}  // namespace lockstep::cuda
