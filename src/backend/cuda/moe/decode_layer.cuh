// A whole MoE layer for up to 16 tokens in one launch. Each token has its own blocks, which run three phases:
//   1. Router (decode_router.cuh). Blocks send their logits to all the others through exchange.cuh.
//   2. Gate and up. Each warp repeats the top-k until it knows its expert, computes a run of that expert's row tiles,
//      and sends its part of the inner row, the result of SwiGLU.
//   3. Down. A block takes some output rows of every chosen expert, a warp for each, so it can add them by itself.
// The sums are those of prefill: the router keeps its split-K parts, experts have none, and each expert's output is
// rounded to BF16 and added best first.
//
// `Experts::visit` names the type that multiplies one warp's run; decode.cu and wgmma_fp8_decode.cu each have theirs.
// If it works in warpgroups, all four warps go through the same number of tiles, whatever their own runs hold.
//
// Code that runs once takes a lone warp about ten cycles for each instruction, and the whole GPU waits for it. So each
// phase works out what it can before it waits for the one ahead, and nothing is called or spilled.
#pragma once

#include <type_traits>

#include "backend/cuda/moe/decode_router.cuh"

namespace lockstep::cuda {

// The scales and biases of rows g and g + 8. They bypass L1, because an offloaded expert's may have just been fetched.
struct TileTerms {
  __device__ void load(const RowTerms* tile, int lane) {
    upper = __ldcg(reinterpret_cast<const float2*>(tile + lane / 4));
    lower = __ldcg(reinterpret_cast<const float2*>(tile + lane / 4 + 8));
  }
  __device__ float2 finish(float2 sums, float token_scale) const {
    return {scale_and_bias(sums.x, {upper.x, upper.y}, token_scale),
            scale_and_bias(sums.y, {lower.x, lower.y}, token_scale)};
  }

  float2 upper = {};
  float2 lower = {};
};

template <class Experts>
class DecodeLayer : ExpertBlock {
 public:
  __device__ explicit DecodeLayer(const MoeDecodeArgs& args) : ExpertBlock(args), router_(*this) {}

  __device__ __forceinline__ void run() const {
    const TileRun up = own_up_run();
    prepare(up);
    router_.send_logits();
    wait_for_previous_kernel();
    leave_stamp(args.stamp, blockDim.x - 1);
    if (warp > kMaxKParts) fetch_input();
    // The shared expert needs no routing, so its warps can start at once and leave the logits to the others.
    const bool is_early = !Experts::kInWarpgroups && up.tiles > 0 && up.choice == shape.active;
    const int early_threads = __syncthreads_count(is_early);
    PlannedRun run(*this, up, up_of(up.choice), plan.up, warp == 0);
    if (!is_early) router_.receive_logits(threadIdx.x - (up.tiles > 0 ? 0 : early_threads), blockDim.x - early_threads);
    if (Experts::kInWarpgroups ? warp < round_up(plan.up.warps, 4) : up.tiles > 0) run_up(run);
    if (is_last_warp()) prepare_down();
    if (down_tiles() > 0) run_down();
  }

 private:
  // All that a warp can know of its run before it knows the expert.
  struct PlannedRun : TileRun {
    __device__ PlannedRun(const ExpertBlock& block, const TileRun& run, const ExpertMatrix& matrix,
                          const ExpertRing& layout, bool signals)
        : TileRun(run),
          matrix(matrix),
          ring(layout, block.warp),
          weights(settled(matrix.weight_tiles + run.first_tile * matrix.row_tile_bytes)),
          row_terms(matrix.row_terms + run.first_tile * kTileRows) {
      ring.describe(matrix.piece_bytes, matrix.row_tile_bytes, max(run.tiles, 0), signals);
    }

    const ExpertMatrix& matrix;
    WarpRing ring;
    const uint8_t* weights;
    const RowTerms* row_terms;
  };

  __device__ int first_down_tile() const { return blockIdx.x * plan.down_tiles; }
  __device__ int down_tiles() const { return min(plan.down_tiles, args.hidden / kTileRows - first_down_tile()); }

  // Runs go round-robin over the blocks and then over the warps, with the shared expert's last.
  __device__ TileRun own_up_run() const {
    const int run = warp * gridDim.x + blockIdx.x;
    const int choice = min(run / plan.expert_runs, shape.active);
    const int first_tile = (run - choice * plan.expert_runs) * plan.run_tiles;
    return {choice, first_tile, min(plan.run_tiles, up_of(choice).shape.row_tiles - first_tile)};
  }

  // Runs before the wait for the previous kernel.
  __device__ void prepare(const TileRun& up) const {
    if (threadIdx.x == blockDim.x - 1) header().exchange_half = take_exchange_half(args.exchange.tickets);
    for (int i = threadIdx.x; i < plan.barriers; i += blockDim.x)
      barrier_init(shared_address(&header() + 1) + 8 * i, 1);
    fence_async_proxy();
    if (up.choice == shape.active && up.tiles > 0 && lane == 0) {
      const ExpertMatrix& shared = args.up[1];
      prefetch_to_l2(shared.weight_tiles + up.first_tile * shared.row_tile_bytes, up.tiles * shared.row_tile_bytes);
    }
    __syncthreads();
    router_.load_bias();
  }

  // By the warps that the router leaves free.
  __device__ void fetch_input() const {
    constexpr int kFirstThread = 32 * (kMaxKParts + 1);
    const Bf16* row = args.in + token * args.hidden;
#pragma unroll 1
    for (int column = 8 * (threadIdx.x - kFirstThread); column < args.hidden;
         column += 8 * (blockDim.x - kFirstThread)) {
      async_copy(input_row() + 2 * column, row + column);
    }
    commit_async_copies();
    if (is_last_warp()) {
      const float scale = token_scale_by_eight(args.token_scales, token);
      if (lane == 0) header().token_scale = scale;
    }
    wait_for_async_copies();
  }

  __device__ __forceinline__ void run_up(PlannedRun& run) const {
    const bool is_routed = run.choice < shape.active;
    const int place = is_routed ? router_.place_of(__shfl_sync(kFullWarp, router_.choose(run.choice + 1), 31)) : 0;
    run.ring.start(at_place(run.weights, place));
    const RowTerms* row_terms = at_place(run.row_terms, place);
    const float scale = header().token_scale * Experts::ready_input(*this);
    Bf16* exchange = settled(sent_inner(run.choice) + 8 * run.first_tile + lane / 4);
    Experts::visit(
        run.matrix.shape.packing, [&]<class Gemv>(std::type_identity<Gemv>) __attribute__((always_inline)) {
          Gemv gemv(*this, run.matrix, place, run);
          TileTerms terms;
#pragma unroll 1
          for (int tile = 0; tile < (Experts::kInWarpgroups ? plan.run_tiles : run.tiles); ++tile) {
            const bool is_live = tile < run.tiles;
            if (is_live) terms.load(row_terms + tile * kTileRows, lane);
            const float2 values = terms.finish(gemv.multiply_input(run.ring, is_live), scale);
            const float inner = apply_gate(values.x, values.y, args.gate);
            const uint32_t pair = pack_bf16(inner, __shfl_down_sync(kFullWarp, inner, 4));
            if (is_live && lane % 8 == 0) send_word(exchange + 8 * tile, pair);
          }
        });
  }

  // Run by the last warp, which has no gate and up. Lane r finds the place and weight of choice r.
  __device__ void prepare_down() const {
    const float2 ending = load_ending(lane);
    const int expert = router_.choose(shape.active);
    const int place = lane < shape.active ? router_.place_of(expert) : 0;
    const float weight = weigh_experts(shape, shared_at<float>(plan.logits_offset), expert, lane);
    if (lane < plan.choices) {
      header().places[lane] = place;
      header().weights[lane] = weight;
    }
    header().residuals[lane] = ending.x;
    header().norm_weights[lane] = ending.y;
    clear_exchange(exchange_half(header().exchange_half ^ 1), args.exchange.half_bytes);
    // Once warp 0 has requested all its weights, prefetch down's. Memory would otherwise idle during the exchange.
    if (blockIdx.x < plan.runs) sync_threads(kDrainedBarrier, 64);
    // Not earlier: the next kernel's first loads would compete with gate and up.
    allow_next_kernel();
    if (lane >= plan.choices || down_tiles() <= 0) return;
    const ExpertMatrix& down = down_of(lane);
    const int bytes = min(down_tiles() * down.row_tile_bytes, plan.prefetch_bytes);
    if (bytes > 0) prefetch_to_l2(at_place(down.weight_tiles, place) + first_down_tile() * down.row_tile_bytes, bytes);
  }

  // A team is one warp for each choice. Teams share the down tiles, and in the last block one may have none.
  __device__ __forceinline__ void run_down() const {
    const int columns = down_tiles() * kTileRows;
    const int team = warp / plan.choices;
    const int tiles = warp < plan.down.warps ? min(plan.team_tiles, down_tiles() - team * plan.team_tiles) : 0;
    const int choice = warp - team * plan.choices;
    PlannedRun run(*this, {choice, first_down_tile() + (tiles > 0 ? team * plan.team_tiles : 0), tiles},
                   down_of(choice), plan.down, false);
    __syncthreads();
    if (warp < (Experts::kInWarpgroups ? round_up(plan.down.warps, 4) : plan.down.warps)) multiply_down(run, team);
    __syncthreads();
    // From the last warp down, because that one has fetched its endings.
#pragma unroll 1
    for (int first = (plan.warps - 1 - warp) * 32; first < columns; first += blockDim.x) {
      const float2 fetched = {header().residuals[lane], header().norm_weights[lane]};
      finish_column(first + lane, columns, first == 0 ? fetched : load_ending(first + lane));
    }
  }

  __device__ __forceinline__ void multiply_down(PlannedRun& run, int team) const {
    const int place = header().places[run.choice];
    run.ring.start(at_place(run.weights, place));
    const RowTerms* row_terms = at_place(run.row_terms, place);
    TileTerms terms;
    terms.load(row_terms, lane);
    const int column = (run.first_tile - first_down_tile()) * kTileRows + lane / 4 + lane % 2 * 8;
    Bf16* output = shared_at<Bf16>(plan.outputs_offset) + column * plan.output_stride + run.choice;
    Experts::visit(
        run.matrix.shape.packing, [&]<class Gemv>(std::type_identity<Gemv>) __attribute__((always_inline)) {
          Gemv gemv(*this, run.matrix, place, run);
          gemv.receive_inner(team);
#pragma unroll 1
          for (int tile = 0; tile < (Experts::kInWarpgroups ? plan.team_tiles : run.tiles); ++tile) {
            const bool is_live = tile < run.tiles;
            if (tile > 0 && is_live) terms.load(row_terms + tile * kTileRows, lane);
            const float2 values = terms.finish(gemv.multiply_inner(run.ring, is_live), 1);
            if (is_live && lane % 4 < 2) *output = round_to_bf16(lane % 2 == 0 ? values.x : values.y);
            output += kTileRows * plan.output_stride;
          }
        });
  }

  // The residual and the norm's weight of one of the block's columns.
  __device__ float2 load_ending(int column) const {
    if (args.norm_weight == nullptr || column >= down_tiles() * kTileRows) return {};
    const int at = first_down_tile() * kTileRows + column;
    return {args.residual[token * args.hidden + at], args.norm_weight[at]};
  }

  // Loads that need no branch go out together. Those past the last choice read other parts of shared memory.
  template <int kFirst, int kEnd>
  __device__ float add_choices(const uint32_t* outputs, float mixed) const {
#pragma unroll
    for (int choice = kFirst; choice < kEnd; ++choice) {
      const float output = choice % 2 == 0 ? low_bf16(outputs[choice / 2]) : high_bf16(outputs[choice / 2]);
      const float next = fmaf(header().weights[choice], output, mixed);
      mixed = choice < plan.choices ? next : mixed;
    }
    return mixed;
  }

  // The same arithmetic as mix and normalize. Called by whole warps.
  __device__ void finish_column(int column, int columns, float2 ending) const {
    const uint32_t* outputs =
        shared_at<uint32_t>(plan.outputs_offset + 2 * min(column, columns - 1) * plan.output_stride);
    const uint32_t index = token * args.hidden + first_down_tile() * kTileRows + column;
    const bool is_live = column < columns;
    static_assert(kNormGroup == kTileRows);
    constexpr int kUsualChoices = 9;
    float mixed = add_choices<0, kUsualChoices>(outputs, 0);
    if (plan.choices > kUsualChoices) mixed = add_choices<kUsualChoices, kMaxActiveExperts + 1>(outputs, mixed);
    const bool is_branch = args.norm_weight == nullptr;
    const float sum = is_branch ? mixed : ending.x + mixed;
    if (is_live) args.residual[index] = sum;
    if (is_branch) return;
    if (is_live) args.normalized[index] = round_to_bf16(sum * ending.y);
    const float squares = warp_sum<1, kNormGroup / 2>(sum * sum);
    if (is_live && lane % kNormGroup == 0) args.square_sums[index / kNormGroup] = squares;
  }

  DecodeRouter router_;
};

}  // namespace lockstep::cuda
