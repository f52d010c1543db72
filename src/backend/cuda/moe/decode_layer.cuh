// A whole MoE layer for up to 16 tokens in one launch. Each token has its own blocks, which run four phases:
//   1. Router (decode_router.cuh). Blocks send their sums to all the others through exchange.cuh.
//   2. Gate and up. Each warp repeats the top-k until it knows its expert, computes a run of that expert's row tiles,
//      and sends its part of the inner row, the result of SwiGLU.
//   3. Down. A block takes some output rows of every chosen expert, a warp for each.
//   4. The weighted sum of those rows (decode_ending.cuh).
// The lowest warps take the router, and gate and up. The highest receive the router's sums and take down, so in a small
// layer they hold its weights by the time that the inner rows arrive.
//
// The sums are those of prefill: the router keeps its split-K parts, experts have none, and each expert's output is
// rounded to BF16 and added best first.
//
// `Experts::visit` names the type that multiplies one warp's run; decode.cu and wgmma_fp8_decode.cu each have theirs.
// If it works in warpgroups, all four warps go through the same number of tiles, whatever their own runs hold.
//
// Code that runs once takes a lone warp about ten cycles for each instruction, and the whole GPU waits for it. So each
// phase works out what it can before it waits for the one ahead.
#pragma once

#include <climits>
#include <type_traits>

#include "backend/cuda/gemm/token_scales.cuh"
#include "backend/cuda/moe/decode_ending.cuh"
#include "backend/cuda/moe/decode_router.cuh"

namespace lockstep::cuda {

// Lane 4 g + t finishes row g or, if t is odd, row g + 8. The scale and bias bypass L1, because an offloaded expert's
// may have just been fetched.
struct LaneRow {
  __device__ static int index(int lane) { return lane / 4 + lane % 2 * 8; }
  __device__ void load(const RowTerms* row) { terms = __ldcg(reinterpret_cast<const float2*>(row)); }
  __device__ float finish(float2 sums, float token_scale, int lane) const {
    return scale_and_bias(lane % 2 == 0 ? sums.x : sums.y, {terms.x, terms.y}, token_scale);
  }

  float2 terms = {};
};

template <class Experts>
class DecodeLayer : ExpertBlock {
 public:
  __device__ explicit DecodeLayer(const MoeDecodeArgs& args) : ExpertBlock(args) {}

  __device__ __forceinline__ void run() const {
    if (threadIdx.x == 32) barrier_init(down_may_start(), 1);
    init_ring_barriers(plan, warp);
    if (threadIdx.x == 0) header().unrequested[0] = INT_MAX;
    RouterSender sender(*this);
    if (threadIdx.x == blockDim.x - 1) header().exchange_half = take_exchange_half(args.exchange.tickets);
    const TileRun up = own_up_run();
    const bool is_shared = up.tiles > 0 && up.choice == shape.active;
    const bool is_early = is_shared && plan.starts_shared_early && warp >= plan.router.warps;
    const int early_threads = __syncthreads_count(is_early);
    sender.run<Experts::kRouterPackings>();
    PlannedRun run(*this, up, up_of(up.choice), plan.up);
    if (is_early) run.ring.start(run.weights);
    if (is_shared && lane == 0) prefetch_to_l2(run.weights, up.tiles * run.matrix.row_tile_bytes);
    if (warp < plan.router.warps) {
      wait_for_previous_kernel();
    } else {
      // The last warps come first, because they have no gate and up.
      RouterReceiver receiver(*this, 32 * (plan.warps - 1 - warp) - (up.tiles > 0 && !is_early ? early_threads : 0));
      fetch_input();
      Experts::ready_input(*this);
      if (!is_early) receiver.run(blockDim.x - 32 * plan.router.warps - early_threads, header().routing_scale);
    }
    if (!is_early) sync_threads(kLogitsBarrier, blockDim.x - early_threads);
    if (Experts::kInWarpgroups ? warp < round_up(plan.up.warps, 4) : up.tiles > 0) run_up(run, is_early);
    if (is_last_warp()) prepare_down();
    if (down_tiles() > 0) run_down(starts_shared_down(up));
  }

 private:
  // All that a warp can know of its run before it knows the expert.
  struct PlannedRun : TileRun {
    __device__ PlannedRun(const ExpertBlock& block, const TileRun& run, const ExpertMatrix& matrix,
                          const ExpertRing& layout)
        : TileRun(run),
          matrix(matrix),
          ring(layout, block.warp),
          weights(settled(matrix.weight_tiles + run.first_tile * matrix.row_tile_bytes)),
          row_terms(matrix.row_terms + run.first_tile * kTileRows) {
      ring.describe(matrix.piece_bytes, matrix.row_tile_bytes, max(run.tiles, 0));
    }

    const ExpertMatrix& matrix;
    WarpRing ring;
    const uint8_t* weights;
    const RowTerms* row_terms;
  };

  __device__ uint32_t down_may_start() const { return shared_address(&header().down_may_start); }

  // Runs go round-robin over the blocks and then over the warps, with the shared expert's last.
  __device__ TileRun own_up_run() const {
    const int run = warp * gridDim.x + blockIdx.x;
    const int choice = min(run / plan.expert_runs, shape.active);
    const int first_tile = (run - choice * plan.expert_runs) * plan.run_tiles;
    return {choice, first_tile, min(plan.run_tiles, up_of(choice).shape.row_tiles - first_tile)};
  }

  // By the warps that the router leaves free. The last two find the scales.
  __device__ void fetch_input() const {
    const int threads = blockDim.x - 32 * plan.router.warps;
    const int column = 8 * (threadIdx.x - 32 * plan.router.warps);
    const Bf16* from = settled(args.in + (token * args.hidden + column));
    const bool finds_scale = warp >= plan.warps - 2;
    const TokenScales scales = is_last_warp() ? args.token_scales : args.routed_by_scales;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int first = 0; first < args.hidden; first += 8 * threads) {
      if (first + column < args.hidden) async_copy(input_row() + 2 * (first + column), from + first);
    }
    commit_async_copies();
    float& scale = is_last_warp() ? header().token_scale : header().routing_scale;
    if (finds_scale) scale = token_scale_by_eight(scales, token);
    leave_stamp(args.stamp, 32 * plan.router.warps);
    wait_for_async_copies();
    sync_threads(kInputBarrier, threads);
  }

  __device__ int choose(int rounds) const {
    const uint32_t* keys = shared_at<uint32_t>(plan.keys_offset);
    return choose_experts(shape.experts, rounds, lane,
                          [=](int first) { return *reinterpret_cast<const uint4*>(keys + first); });
  }

  __device__ int place_of(int expert) const {
    return args.places != nullptr ? __ldcg(args.places + expert) : expert * args.places_per_expert;
  }

  // Down's first warp may have a routed run before it, and would then hold up the block. But it has the shared expert,
  // whose weights it can request at once.
  __device__ bool starts_shared_down(const TileRun& up) const {
    return !Experts::kInWarpgroups && plan.starts_down_early && warp == plan.down.first_warp &&
           plan.choices > shape.active && up.choice < shape.active && up.tiles > 0 && down_tiles() > 0;
  }

  __device__ __forceinline__ void run_up(PlannedRun& run, bool has_started) const {
    const bool is_routed = run.choice < shape.active;
    const int place = is_routed ? __shfl_sync(kFullWarp, place_of(choose(run.choice + 1)), 31) : 0;
    if (!has_started) run.ring.start(at_place(run.weights, place));
    if (starts_shared_down(run)) {
      PlannedRun down(*this, {shape.active, first_down_tile(), min(plan.team_tiles, down_tiles())}, args.down[1],
                      plan.down);
      down.ring.start(down.weights);
    }
    run.ring.report_to(&header().unrequested[warp]);
    const RowTerms* row_terms = at_place(run.row_terms, place);
    const float scale = header().token_scale;
    Bf16* exchange = settled(sent_inner(lane % 4, run.choice) + 8 * run.first_tile + lane / 8 * 2);
    Experts::visit(
        run.matrix.shape.packing, [&]<class Gemv>(std::type_identity<Gemv>) __attribute__((always_inline)) {
          Gemv gemv(*this, run.matrix, place, run);
          LaneRow row;
#pragma unroll 1
          for (int tile = 0; tile < (Experts::kInWarpgroups ? plan.run_tiles : run.tiles); ++tile) {
            const bool is_live = tile < run.tiles;
            if (is_live) row.load(row_terms + tile * kTileRows + LaneRow::index(lane));
            const float value = row.finish(gemv.multiply_input(run.ring, is_live), scale, lane);
            const auto of_lane = [&](int other) { return __shfl_sync(kFullWarp, value, other, 8); };
            const uint32_t pair =
                pack_bf16(apply_gate(of_lane(0), of_lane(1), args.gate), apply_gate(of_lane(4), of_lane(5), args.gate));
            if (is_live && lane % 8 < plan.copies) send_word(exchange + 8 * tile, pair);
          }
        });
  }

  // Run by the last warp, which has no gate and up. Lane r finds the place and weight of choice r.
  __device__ void prepare_down() const {
    const int expert = choose(shape.active);
    const int place = lane < shape.active ? place_of(expert) : 0;
    const float weight = weigh_experts(shape, shared_at<float>(plan.logits_offset), expert, lane);
    if (lane < plan.choices) {
      header().places[lane] = place;
      header().weights[lane] = weight;
    }
    ColumnEnding::fetch_first(*this);
    __syncwarp();
    clear_exchange(exchange_half(header().exchange_half ^ 1), args.exchange.half_bytes);
    // Once warp 0 has requested all its weights, prefetch down's. Memory would otherwise idle during the exchange.
    const volatile int& unrequested = header().unrequested[0];
    while (blockIdx.x < plan.runs && __any_sync(kFullWarp, unrequested > 0)) __nanosleep(40);
    if (lane == 0) barrier_arrive(down_may_start());
    // Not earlier: the next kernel's first loads would compete with gate and up.
    allow_next_kernel();
    const ExpertMatrix& down = down_of(lane);
    const int bytes = min(down_tiles() * down.row_tile_bytes, plan.prefetch_bytes);
    if (lane < plan.choices && bytes > 0) {
      prefetch_to_l2(at_place(down.weight_tiles, place) + first_down_tile() * down.row_tile_bytes, bytes);
    }
    __syncwarp();
  }

  // A team is one warp for each choice, the last choice first. Teams share the down tiles, and in the last block one
  // may have none.
  __device__ __forceinline__ void run_down(bool has_started) const {
    const int index = warp - plan.down.first_warp;
    const bool has_choice = index >= 0 && index < plan.down.warps;
    const bool takes_part = Experts::kInWarpgroups ? index >= 0 && index < round_up(plan.down.warps, 4) : has_choice;
    const int team = max(index, 0) / plan.choices;
    const int tiles = has_choice ? min(plan.team_tiles, down_tiles() - team * plan.team_tiles) : 0;
    const int member = max(index, 0) - team * plan.choices;
    const int choice = member == 0 ? plan.choices - 1 : member - 1;
    PlannedRun run(*this, {choice, first_down_tile() + (tiles > 0 ? team * plan.team_tiles : 0), tiles},
                   down_of(choice), plan.down);
    if (plan.starts_down_early) {
      barrier_wait(down_may_start(), 0);
    } else {
      __syncthreads();
    }
    if (takes_part) multiply_down(run, team, has_started);
    // From the last warp down, because that one has fetched its endings.
    int first = (plan.warps - 1 - warp) * 32;
    ColumnEnding ending(*this);
    const int columns = down_tiles() * kTileRows;
    if (first < columns) ending.prepare(first);
    __syncthreads();
#pragma unroll 1
    while (first < columns) {
      ending.finish();
      first += blockDim.x;
      if (first < columns) ending.prepare(first);
    }
  }

  __device__ __forceinline__ void multiply_down(PlannedRun& run, int team, bool has_started) const {
    const int place = __shfl_sync(kFullWarp, header().places[run.choice], 0);
    run.ring.start(at_place(run.weights, place), has_started);
    const RowTerms* row_terms = at_place(run.row_terms, place);
    LaneRow row;
    row.load(row_terms + LaneRow::index(lane));
    const int column = (run.first_tile - first_down_tile()) * kTileRows + LaneRow::index(lane);
    Bf16* output = shared_at<Bf16>(plan.outputs_offset) + column * plan.output_stride + run.choice;
    Experts::visit(
        run.matrix.shape.packing, [&]<class Gemv>(std::type_identity<Gemv>) __attribute__((always_inline)) {
          Gemv gemv(*this, run.matrix, place, run);
          const int tiles = Experts::kInWarpgroups ? plan.team_tiles : run.tiles;
          if (!Experts::kInWarpgroups && tiles <= 0) gemv.receive_inner(team);
#pragma unroll 1
          for (int tile = 0; tile < tiles; ++tile) {
            const bool is_live = tile < run.tiles;
            if (tile > 0 && is_live) row.load(row_terms + tile * kTileRows + LaneRow::index(lane));
            const float value = row.finish(gemv.multiply_inner(run.ring, is_live, tile == 0, team), 1, lane);
            if (is_live && lane % 4 < 2) *output = round_to_bf16(value);
            output += kTileRows * plan.output_stride;
          }
        });
  }
};

}  // namespace lockstep::cuda
