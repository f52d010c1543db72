// The last four warps of a grouped MoE kernel, which feed its consumers:
//   - The scheduler draws tickets and queues their items. It also tells the other blocks of finished gate and up.
//   - One warp loads the weights by TMA, and the scales.
//   - Two gather each token's input by cp.async, from wherever it lies.
#pragma once

#include "backend/cuda/moe/grouped_pipeline.cuh"

namespace lockstep::cuda {

// Where a token's entry lies in GroupedItem::input_rows, so that a gatherer's tokens are adjacent.
__device__ inline int gather_position(int token) { return token % 8 * (kItemTokens / 8) + token / 8; }

class ItemScheduler {
 public:
  __device__ explicit ItemScheduler(const GroupedArgs& args) : args_(args), newest_(args), oldest_(args) {}

  __device__ void run() {
    const volatile int& requested = newest_.header().requested_stages;
    const int routed_tiles = __ldcg(args_.tile_count);
    int number = blockIdx.x;
    for (int queued = 0;;) {
      const Ticket ticket = read_ticket(args_.plan, routed_tiles, number);
      if (ticket.gemm == kExpertGemms) break;
      queue(ticket);
      queued += args_.plan.cuts[ticket.gemm].steps;
      // A ticket drawn early would be kept from a block that is free sooner.
      report_until([&] { return queued - requested <= args_.plan.lead_stages; });
      if (lane_ == 0) number = gridDim.x + atomicAdd(args_.progress, 1);
      number = __shfl_sync(kFullWarp, number, 0);
    }
    allow_next_kernel();
    report_until([&] { return unreported_ < kQueuedItems; });
    newest_.item().tokens = 0;
    newest_.post_item();
    report_until([&] { return unreported_ == 0; });
  }

 private:
  // Every wait reports meanwhile, because what it waits for may depend on this block's own items.
  template <class Condition>
  __device__ void report_until(Condition condition) {
    while (!__all_sync(kFullWarp, condition())) {
      if (unreported_ == 0 || !oldest_.is_finished()) {
        __nanosleep(100);
        continue;
      }
      const GroupedItem& item = oldest_.item();
      if (lane_ == 0 && !is_down(item.gemm)) {
        asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(args_.progress + 1 + item.tile) : "memory");
      }
      oldest_.next_item();
      --unreported_;
    }
  }

  __device__ int finished_blocks(int tile) const {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(args_.progress + 1 + tile) : "memory");
    return count;
  }

  __device__ void queue(const Ticket& ticket) {
    const GroupedPlan& plan = args_.plan;
    const bool is_shared = ticket.gemm >= kSharedUp;
    const int first_token = ticket.tile * plan.tile_tokens;
    ExpertTile tile{0, first_token, min(first_token + plan.tile_tokens, args_.tokens)};
    bool is_alone = false;
    if (!is_shared) {
      const ExpertTile* own = args_.tiles + ticket.tile;
      const int4 words = __ldcg(reinterpret_cast<const int4*>(own));
      const int before = ticket.tile > 0 ? __ldcg(&own[-1].place) : -1;
      const int after = __ldcg(&own[1].place);
      tile = {words.x, words.y, words.z};
      is_alone = before != tile.place && after != tile.place;
    }
    // Past the tile's end its last token repeats.
    uint32_t entries[kItemTokens / 32];
#pragma unroll
    for (int i = 0; i < kItemTokens / 32; ++i) {
      const int index = min(tile.first_row + lane_ + 32 * i, tile.end_row - 1);
      entries[i] = is_shared ? index * kMaxActiveExperts : __ldcg(args_.lists + index);
    }
    const int number = is_shared ? ticket.tile : plan.shared_tiles + ticket.tile;
    if (is_down(ticket.gemm)) {
      report_until([&] { return finished_blocks(number) == plan.cuts[ticket.gemm - 1].row_blocks; });
    }
    report_until([&] { return unreported_ < kQueuedItems; });
    GroupedItem& item = newest_.item();
#pragma unroll
    for (int i = 0; i < kItemTokens / 32; ++i) {
      const int token = entries[i] / kMaxActiveExperts;
      const int row = entries[i] % kMaxActiveExperts * args_.tokens + token;
      item.input_rows[gather_position(lane_) + 4 * i] = is_down(ticket.gemm) ? row : token;
      item.output_rows[lane_ + 32 * i] = row;
    }
    if (lane_ == 0) {
      item.gemm = ticket.gemm;
      item.place = tile.place;
      item.row_block = ticket.row_block;
      item.tokens = tile.end_row - tile.first_row;
      item.tile = number;
      item.has_weights_alone = is_alone;
    }
    newest_.post_item();
    ++unreported_;
  }

  const GroupedArgs& args_;
  GroupedPipeline newest_;
  GroupedPipeline oldest_;
  const int lane_ = threadIdx.x % 32;
  int unreported_ = 0;
};

// The stage counts as one arrival fuller once this thread's copies have landed.
__device__ inline void arrive_after_copies(const GroupedPipeline& pipeline) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline.full()) : "memory");
}

template <class Value>
__device__ void async_copy_value(Value& to, const Value* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(&to)), "l"(from), "n"(sizeof(Value))
               : "memory");
}

template <bool kNative>
class WeightLoader {
 public:
  __device__ WeightLoader(const GroupedArgs& args, GroupedPipeline& pipeline)
      : args_(args), pipeline_(pipeline), item_(pipeline.item()) {
#pragma unroll
    for (int i = 0; i < kItemTokens / 32; ++i) rows_[i] = item_.input_rows[gather_position(lane_) + 4 * i];
  }

  // `requested` counts all of the block's stages.
  __device__ void run(int& requested) {
    const uint64_t policy = l2_policy(item_.has_weights_alone != 0);
#pragma unroll 1
    for (int step = 0; step < cut_.steps; ++step, pipeline_.next_stage()) {
      pipeline_.wait_until_empty();
      if (lane_ == 0) {
        request_weights(step, policy);
        *static_cast<volatile int*>(&pipeline_.header().requested_stages) = ++requested;
      }
      if (step == 0) request_item_scales();
      if constexpr (kNative) request_stage_scales(step);
      arrive_after_copies(pipeline_);
    }
  }

 private:
  __device__ void request_weights(int step, uint64_t policy) const {
    barrier_expect(pipeline_.full(), kItemRowTiles * cut_.piece_bytes);
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {0, %4, %5, %6}], [%2], %3;" ::"r"(shared_address(pipeline_.weights())),
        "l"(&gemm_.weights), "r"(pipeline_.full()), "l"(policy), "r"(first_row_tile_), "r"(step), "r"(place_)
        : "memory");
  }

  // The scales of neighbouring input rows lie `stride` apart.
  __device__ void request_token_scales(float* to, const float* scales, int stride) const {
#pragma unroll
    for (int i = 0; i < kItemTokens / 32; ++i) {
      if (lane_ + 32 * i < tokens_) async_copy_value(to[lane_ + 32 * i], scales + rows_[i] * stride);
    }
  }

  __device__ void request_item_scales() const {
    const RowTerms* terms = terms_at(gemm_.row_terms, place_);
    const int last_row = gemm_.shape.row_tiles * kTileRows - 1;
#pragma unroll 4
    for (int row = lane_; row < kItemRows; row += 32) {
      async_copy_value(item_.row_scales[row], &terms[min(first_row_tile_ * kTileRows + row, last_row)].scale);
    }
    if (!is_down(id_)) request_token_scales(item_.token_scales, args_.token_scales, 1);
  }

  // A native layer's block scales cover 128 rows of gate, of up and of down, so one row tile speaks for eight.
  __device__ void request_stage_scales(int step) const {
    StageScales& scales = pipeline_.scratch<Fp8Scratch>().scales[pipeline_.stage()];
    const int row_tile = min(first_row_tile_ + lane_ * 8, gemm_.shape.row_tiles - 1);
    const BlockScale* first = gemm_.block_scales + int64_t{place_} * (kPlaceBytes / sizeof(BlockScale));
    if (lane_ < 2) async_copy_value(scales.weights[lane_], first + (row_tile * cut_.panels + step));
    if (is_down(id_)) request_token_scales(scales.tokens, gemm_.inner_scales + step, cut_.panels);
  }

  const GroupedArgs& args_;
  GroupedPipeline& pipeline_;
  GroupedItem& item_;
  const int lane_ = threadIdx.x % 32;
  const int tokens_ = item_.tokens;
  // The shuffles put these in uniform registers.
  const int id_ = __shfl_sync(kFullWarp, item_.gemm, 0);
  const int place_ = __shfl_sync(kFullWarp, item_.place, 0);
  const int first_row_tile_ = __shfl_sync(kFullWarp, item_.row_block, 0) * kItemRowTiles;
  const ExpertGemm& gemm_ = args_.gemms[id_];
  const ExpertGemmCut& cut_ = args_.plan.cuts[id_];
  int rows_[kItemTokens / 32];
};

// The compiler would widen both factors first.
__device__ inline const uint8_t* row_at(const uint8_t* first, int row, int stride) {
  const uint8_t* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride), "l"(first));
  return address;
}

// Copies 16 bytes of four tokens, each eight rows on from the last, of which the first `tokens` / 8 exist. One
// statement holds all four, so that each has its own address registers: a copy keeps them until it has left the queue.
template <int kOffset>
__device__ void gather_four(uint32_t to, const uint8_t* const (&from)[4], int tokens) {
  asm volatile(
      "{.reg .pred a, b, c, d;"
      "setp.gt.s32 a, %5, 0; setp.gt.s32 b, %5, 8; setp.gt.s32 c, %5, 16; setp.gt.s32 d, %5, 24;"
      "@a cp.async.cg.shared.global [%0], [%1 + %6], 16; @b cp.async.cg.shared.global [%0 + 1024], [%2 + %6], 16;"
      "@c cp.async.cg.shared.global [%0 + 2048], [%3 + %6], 16;"
      "@d cp.async.cg.shared.global [%0 + 3072], [%4 + %6], 16;}" ::"r"(to),
      "l"(from[0]), "l"(from[1]), "l"(from[2]), "l"(from[3]), "r"(tokens), "n"(kOffset)
      : "memory");
}

// Eight gatherers copy a token's panel, under the swizzle that wgmma expects, and take every eighth token.
template <bool kNative>
__device__ void gather_item(const GroupedArgs& args, GroupedPipeline& pipeline) {
  const GroupedItem& item = pipeline.item();
  const int id = __shfl_sync(kFullWarp, item.gemm, 0);
  const int first = threadIdx.x / 8 % 8;
  const int unit = threadIdx.x % 8;
  const int tokens = __shfl_sync(kFullWarp, item.tokens, 0);
  const int stride = args.gemms[id].in_stride;
  const int stage_panels = kNative ? 1 : args.plan.cuts[id].stage_panels;
  const auto* own_rows = reinterpret_cast<const int4*>(item.input_rows + gather_position(first));
  const uint8_t* panel = args.gemms[id].in + 16 * unit;
  int4 rows = own_rows[0];
#pragma unroll 1
  for (int panels = args.plan.cuts[id].panels; panels > 0; panels -= stage_panels, pipeline.next_stage()) {
    uint32_t to = pipeline.inputs() + first * kPanelBytes + (unit ^ first) * 16;
    pipeline.wait_until_empty();
#pragma unroll 1
    for (int done = 0; done < tokens; done += 32, to += 32 * kPanelBytes) {
      const uint8_t* const from[4] = {row_at(panel, rows.x, stride), row_at(panel, rows.y, stride),
                                      row_at(panel, rows.z, stride), row_at(panel, rows.w, stride)};
      rows = own_rows[done + 32 < tokens ? done / 32 + 1 : 0];
      gather_four<0>(to, from, tokens - done - first);
      if (min(panels, stage_panels) < 2) continue;
      gather_four<kPanelBytes>(to + args.plan.tile_tokens * kPanelBytes, from, tokens - done - first);
    }
    arrive_after_copies(pipeline);
    panel += stage_panels * kPanelBytes;
  }
}

// The whole work of the block's last warpgroup, of which this is warp `member`.
template <bool kNative>
__device__ void feed_consumers(const GroupedArgs& args, GroupedPipeline& pipeline, int member) {
  const int gemm = threadIdx.x % 128;
  if (gemm < kExpertGemms && args.plan.cuts[gemm].steps > 0) prefetch_tensor_map(args.gemms[gemm].weights);
  wait_for_previous_kernel();
  if (member < GroupedPipeline::kGatherers / 32) {
    for (; pipeline.wait_for_item(); pipeline.next_item()) gather_item<kNative>(args, pipeline);
  } else if (member < GroupedPipeline::kLoaders / 32) {
    for (int requested = 0; pipeline.wait_for_item(); pipeline.next_item()) {
      WeightLoader<kNative>(args, pipeline).run(requested);
    }
  } else {
    ItemScheduler(args).run();
  }
  commit_async_copies();
  wait_for_async_copies();
}

}  // namespace lockstep::cuda
