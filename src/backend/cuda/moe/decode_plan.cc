#include "backend/cuda/moe/decode_plan.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/integers.h"

namespace lockstep::cuda {
namespace {

// This many warps fit beside a fused GEMV, so the block starts before that kernel ends.
constexpr int kUsualWarps = 12;
// Twelve warps cannot multiply as fast as memory delivers. On longer runs than this, more are worth a later start.
constexpr int kShortRunTiles = 32;
constexpr int kMostRouterWarps = 8;
// For one token. Two tokens and more have a single copy each.
constexpr int kMostCopies = 2;
// What memory delivers between the last request for gate and up and the first for down.
constexpr int kPrefetchBytes = 10 << 20;
// Of all warps together. A warp whose expert ranks lower starts later, and its first pieces should not queue behind
// deep rings.
constexpr int kRingBytes = 44 << 10;

int choices_of(const ExpertShape& shape) { return shape.active + (shape.shared_width > 0 ? 1 : 0); }
int logits_of(const ExpertShape& shape) { return round_up(shape.experts + 1, 32); }
int inner_stride_of(const ExpertShape& shape) { return std::max(shape.width, shape.shared_width); }
int token_exchange_bytes(const ExpertShape& shape) {
  return 4 * kMaxKParts * logits_of(shape) + 2 * choices_of(shape) * inner_stride_of(shape);
}

// The warps that take part in a phase in which so many have work.
int taking_part(const MoeDecodeWork& work, int warps) { return work.routed.is_native() ? round_up(warps, 4) : warps; }

int largest_piece(const Submatrix& routed, const Submatrix& shared) {
  const int shared_bytes = shared.shape.row_tiles > 0 ? ring_piece_bytes(shared.shape.packing) : 0;
  return std::max(ring_piece_bytes(routed.shape.packing), shared_bytes);
}

bool fit_ring(ExpertRing& ring, int wanted_pieces, int room) {
  ring.pieces = std::min({wanted_pieces, kMaxRingPieces, room / ring.warps / ring.piece_bytes});
  return ring.pieces > 0;
}

int usual_pieces(const ExpertRing& ring) { return std::max(kRingBytes / ring.warps / ring.piece_bytes, 2); }

// Finds the shortest runs that leave every block a warp to spare, and returns how many warps have one.
int deal_runs(const MoeDecodeWork& work, ExpertSchedule& plan) {
  const int routed_tiles = work.routed.gate_up.shape.row_tiles;
  const int shared_tiles = work.shared.gate_up.shape.row_tiles;
  for (plan.run_tiles = 1;; ++plan.run_tiles) {
    plan.expert_runs = ceil_div(routed_tiles, plan.run_tiles);
    plan.runs = work.shape.active * plan.expert_runs + ceil_div(shared_tiles, plan.run_tiles);
    if (const int warps = ceil_div(plan.runs, plan.blocks); taking_part(work, warps) < plan.warps) return warps;
  }
}

int router_inputs_bytes(const ExpertSchedule& plan) { return plan.router.warps * plan.router_row_bytes; }

int deep_rings_end(const ExpertSchedule& plan) {
  const auto two_pieces = [](const ExpertRing& ring) { return 2 * ring.warps * ring.piece_bytes; };
  return std::max(plan.up.offset + two_pieces(plan.up), plan.inputs_offset + plan.inner_bytes + two_pieces(plan.down));
}

// The smallest budget that holds deep enough rings, from those that leave room for: a fused GEMV, a second block like
// this one, a small kernel, or nothing.
int shared_budget(const ExpertSchedule& plan, const GpuFeatures& features) {
  const int half = (features.shared_bytes - kReservedBytesPerBlock) / 2;
  for (const int budget : {kMixerSharedBytes + kReservedBytesPerBlock, half, half * 3 / 2}) {
    if (budget >= deep_rings_end(plan)) return budget;
  }
  return features.shared_bytes;
}

void lay_out_fixed_memory(const MoeDecodeWork& work, ExpertSchedule& plan) {
  int end = sizeof(MoeDecodeHeader);
  for (ExpertRing* ring : {&plan.router, &plan.up, &plan.down}) {
    ring->barriers_offset = std::exchange(end, end + 8 * kMaxRingPieces);
  }
  end = round_up(static_cast<int>(sizeof(MoeDecodeHeader)) + plan.warps * kWarpBarrierBytes, 128);
  const auto take = [&end](int bytes) { return std::exchange(end, round_up(end + bytes, 128)); };
  plan.logits_offset = take(4 * plan.keys);
  plan.keys_offset = take(4 * plan.keys);
  plan.outputs_offset = take(2 * plan.output_stride * plan.down_tiles * kTileRows);
  plan.inner_scales_offset = take(4 * plan.down.warps * plan.inner_blocks);
  // The row in FP8 follows the row, and the last wgmma reads 128 bytes beyond its padded end.
  const int hidden = work.routed.down.shape.row_tiles * kTileRows;
  plan.inputs_offset = take(2 * hidden + (work.routed.is_native() ? hidden + 2 * kFp8BlockCols : 0));
  plan.up.offset = end;
}

// False if a warp would have no ring.
bool lay_out_rings(const MoeDecodeWork& work, ExpertSchedule& plan) {
  const int end = plan.shared_bytes / 128 * 128;
  const GemmShape& down = work.routed.down.shape;
  const int down_pieces = plan.team_tiles * ceil_div(down.k_tiles, ring_piece_tiles(down.packing));
  if (!fit_ring(plan.up, usual_pieces(plan.up), end - plan.up.offset)) return false;
  const int up_end = plan.up.offset + plan.up.bytes();

  const GemmShape& router = work.router[0];
  const int router_pieces = ceil_div(router.k_tiles / router.k_parts, ring_piece_tiles(router.packing));
  if (!fit_ring(plan.router, router_pieces, end - plan.up.offset - router_inputs_bytes(plan))) return false;
  plan.router.offset = end - plan.router.bytes();
  plan.router_inputs_offset = plan.router.offset - router_inputs_bytes(plan);
  plan.starts_shared_early = !work.routed.is_native() && plan.router_inputs_offset >= up_end;

  // An early warp holds one more piece in its registers.
  plan.starts_down_early = !work.routed.is_native() &&
                           fit_ring(plan.down, usual_pieces(plan.down), end - up_end - plan.inner_bytes) &&
                           plan.down.pieces >= std::min(down_pieces - 1, 2);
  const int late_room = end - plan.inputs_offset - plan.inner_bytes;
  if (!plan.starts_down_early && !fit_ring(plan.down, usual_pieces(plan.down), late_room)) return false;
  plan.down.offset = end - plan.down.bytes();
  plan.inner_offset = plan.down.offset - plan.inner_bytes;
  return true;
}

ExpertSchedule share_out(const MoeDecodeWork& work, int tokens, int blocks, int most_warps) {
  const ExpertShape& shape = work.shape;
  const GemmShape& down = work.routed.down.shape;
  ExpertSchedule plan{.tokens = tokens,
                      .blocks = blocks,
                      .warps = most_warps,
                      .choices = choices_of(shape),
                      .logits = logits_of(shape),
                      .keys = std::max(round_up(shape.experts, 128), logits_of(shape)),
                      .inner_stride = inner_stride_of(shape),
                      .copies = std::max(kMostCopies / tokens, 1),
                      .exchange_bytes = token_exchange_bytes(shape)};
  plan.up.warps = deal_runs(work, plan);
  plan.output_stride = round_up(plan.choices, 2);
  plan.down_tiles = ceil_div(down.row_tiles, plan.blocks);
  const int down_runs = tokens * ceil_div(down.row_tiles, plan.down_tiles) * plan.choices;
  plan.prefetch_bytes = kPrefetchBytes / down_runs / 128 * 128;

  for (const GemmShape& router : work.router) {
    plan.router_items += router.row_tiles * router.k_parts;
    plan.router_row_bytes = std::max(plan.router_row_bytes, 2 * router.k_tiles / router.k_parts * kTileCols);
    plan.router.piece_bytes = std::max(plan.router.piece_bytes, ring_piece_bytes(router.packing));
  }
  plan.lone_gate_item = work.router[0].row_tiles * work.router[0].k_parts;
  plan.router.warps = std::min(ceil_div(plan.router_items, blocks), kMostRouterWarps);
  plan.up.piece_bytes = largest_piece(work.routed.gate_up, work.shared.gate_up);
  const int most_teams = most_warps == kMostExpertWarps ? most_warps / plan.choices : 1;
  plan.team_tiles = ceil_div(plan.down_tiles, most_teams);
  const int teams = ceil_div(plan.down_tiles, plan.team_tiles);
  plan.team_units = ceil_div(plan.inner_stride / 8, teams);
  plan.down = {.warps = plan.choices * teams, .piece_bytes = largest_piece(work.routed.down, work.shared.down)};
  plan.warps = std::max({kUsualWarps, taking_part(work, plan.up.warps) + 1, taking_part(work, plan.down.warps)});
  // Down takes the highest warps, which have the least of gate and up.
  const int spare = plan.warps - taking_part(work, plan.down.warps);
  plan.down.first_warp = work.routed.is_native() ? spare / 4 * 4 : spare;
  plan.inner_bytes = 2 * plan.choices * plan.inner_stride;
  if (work.routed.is_native()) {
    plan.inner_blocks = ceil_div(plan.inner_stride, kFp8BlockCols);
    plan.inner_bytes = (taking_part(work, plan.down.warps) * plan.inner_blocks + 1) * kFp8BlockCols;
  }
  lay_out_fixed_memory(work, plan);
  return plan;
}

}  // namespace

int64_t exchange_bytes(const ExpertShape& shape) {
  return kTicketBytes + int64_t{2} * kGemvTokens * token_exchange_bytes(shape);
}

ExpertSchedule plan_moe_decode(const MoeDecodeWork& work, int tokens, int resident_blocks,
                               const GpuFeatures& features) {
  const int blocks = std::max(resident_blocks / tokens, 1);
  // However long the runs, each choice needs one of its own.
  const bool has_many_choices = taking_part(work, ceil_div(choices_of(work.shape), blocks)) >= kUsualWarps;
  ExpertSchedule plan = share_out(work, tokens, blocks, has_many_choices ? kMostExpertWarps : kUsualWarps);
  if (plan.run_tiles * work.routed.gate_up.shape.k_tiles > kShortRunTiles) {
    const ExpertSchedule crowded = share_out(work, tokens, blocks, kMostExpertWarps);
    if (deep_rings_end(crowded) <= features.shared_bytes) plan = crowded;
  }
  plan.shared_bytes = shared_budget(plan, features);
  if (lay_out_rings(work, plan)) return plan;
  if (tokens == 1) fail("the CUDA back end has too little shared memory for experts this wide");
  return plan_moe_decode(work, ceil_div(tokens, 2), resident_blocks, features);
}

void check_shape(const ExpertsSource& source, int resident_blocks, const InputRule& rule) {
  const ExpertLayout routed = plan_routed_experts(source, rule);
  const ExpertLayout shared = plan_shared_expert(source, rule);
  std::vector<GemmShape> router;
  for (const Submatrix& sub : plan_submatrices(router_of(source))) router.push_back(sub.shape);
  // If one token fits, any number runs, in several launches if need be.
  plan_moe_decode({source.shape, router, routed, shared}, 1, resident_blocks, rule.features);
}

}  // namespace lockstep::cuda
