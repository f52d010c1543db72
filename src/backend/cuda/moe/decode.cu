// A whole MoE layer for up to 8 tokens in one launch. Each token has its own blocks, which run three phases:
//   1. Router. Blocks share out its row tiles, and send their logits to all the others through exchange.cuh.
//   2. Gate and up. Each warp repeats the top-k until it knows its expert, computes a run of that expert's row tiles,
//      and sends its part of the inner row, the result of SwiGLU.
//   3. Down. A block takes some output rows of every chosen expert, a warp for each, so it can add them by itself.
// The sums are those of prefill: the router keeps its split-K parts, experts have none, and each expert's output is
// rounded to BF16 and added best first.
#include "backend/cuda/moe/exchange.cuh"
#include "backend/cuda/moe/routing.cuh"
#include "backend/cuda/moe/warp_ring.cuh"

namespace lockstep::cuda {
namespace {

// Named barriers. They are not __syncthreads, because only some warps take part, from different places in the code.
constexpr int kLogitsBarrier = 2;
constexpr int kInnerRowsBarrier = 3;

// The scales and biases of rows g and g + 8. They bypass L1, because an offloaded expert's may have just been fetched.
struct TileTerms {
  __device__ TileTerms(const RowTerms* tile, int lane)
      : upper(__ldcg(reinterpret_cast<const float2*>(tile + lane / 4))),
        lower(__ldcg(reinterpret_cast<const float2*>(tile + lane / 4 + 8))) {}
  __device__ float2 finish(float2 sums, float token_scale) const {
    return {scale_and_bias(sums.x, {upper.x, upper.y}, token_scale),
            scale_and_bias(sums.y, {lower.x, lower.y}, token_scale)};
  }

  float2 upper;
  float2 lower;
};

// Neighbouring row tiles of one of the token's experts.
struct TileRun {
  int choice = 0;
  int first_tile = 0;
  int tiles = 0;
};

__device__ const uint8_t* weights_at(const ExpertMatrix& matrix, int place, int row_tile) {
  return matrix.weight_tiles + int64_t{place} * kPlaceBytes + int64_t{row_tile} * matrix.row_tile_bytes;
}

class ExpertBlock {
 public:
  __device__ explicit ExpertBlock(const MoeDecodeArgs& args)
      : args_(args), plan_(args.plan), shape_(args.routing.shape) {}

  __device__ void run() const {
    const TileRun up = own_up_run();
    run_router(up);
    // The shared expert needs no routing, so its warps start at once and the others receive the logits.
    const int early_threads = __syncthreads_count(up.tiles > 0 && up.choice == shape_.active);
    if (up.tiles > 0) {
      run_up(up, blockDim.x - early_threads);
    } else {
      receive_logits(threadIdx.x - early_threads, blockDim.x - early_threads);
      if (is_last_warp()) prepare_down();
    }
    if (down_tiles() > 0) run_down();
  }

 private:
  template <class T>
  __device__ static T* at(int offset) {
    return reinterpret_cast<T*>(dynamic_shared() + offset);
  }
  __device__ MoeDecodeHeader& header() const { return *at<MoeDecodeHeader>(0); }
  __device__ uint32_t input_row() const { return shared_address(dynamic_shared()) + plan_.inputs_offset; }
  __device__ bool is_last_warp() const { return warp_ == plan_.warps - 1; }
  __device__ const ExpertMatrix& up_of(int choice) const { return args_.up[choice == shape_.active ? 1 : 0]; }
  __device__ const ExpertMatrix& down_of(int choice) const { return args_.down[choice == shape_.active ? 1 : 0]; }
  __device__ int first_router_tile() const {
    const int tile = static_cast<int>(blockIdx.x) - plan_.first_router_block;
    return tile < 0 ? tile + plan_.blocks : tile;
  }
  __device__ int first_down_tile() const { return blockIdx.x * plan_.down_tiles; }
  __device__ int down_tiles() const { return min(plan_.down_tiles, args_.hidden / kTileRows - first_down_tile()); }

  __device__ uint8_t* exchange_half(int half) const { return args_.exchange.halves + half * args_.exchange.half_bytes; }
  __device__ float* sent_logits() const {
    return reinterpret_cast<float*>(exchange_half(header().exchange_half) + token_ * plan_.exchange_bytes);
  }
  __device__ Bf16* sent_inner(int choice) const {
    return reinterpret_cast<Bf16*>(sent_logits() + plan_.logits) + choice * plan_.inner_stride;
  }

  // Runs go round-robin over the blocks and then over the warps, with the shared expert's last.
  __device__ TileRun own_up_run() const {
    const int run = warp_ * gridDim.x + blockIdx.x;
    const int choice = min(run / plan_.expert_runs, shape_.active);
    const int first_tile = (run - choice * plan_.expert_runs) * plan_.run_tiles;
    return {choice, first_tile, min(plan_.run_tiles, up_of(choice).shape.row_tiles - first_tile)};
  }

  // Runs before the wait for the previous kernel.
  __device__ void prepare(const TileRun& up, WarpRing& router) const {
    for (int i = threadIdx.x; i < plan_.barriers; i += blockDim.x) {
      barrier_init(shared_address(&header() + 1) + 8 * i, 1);
    }
    fence_async_proxy();
    __syncthreads();
    if (first_router_tile() < plan_.router_tiles) request_router(router, first_router_tile());
    if (up.choice == shape_.active && up.tiles > 0 && lane_ == 0) {
      prefetch_to_l2(weights_at(args_.up[1], 0, up.first_tile), up.tiles * args_.up[1].row_tile_bytes);
    }
    if (threadIdx.x == blockDim.x - 1) header().exchange_half = take_exchange_half(args_.exchange.tickets);
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.keys; i += blockDim.x) {
      at<float>(plan_.keys_offset)[i] = args_.routing.bias != nullptr && i < shape_.experts ? args_.routing.bias[i] : 0;
    }
    __syncthreads();
  }

  __device__ void run_router(const TileRun& up) const {
    WarpRing ring(plan_.router, warp_);
    prepare(up, ring);
    wait_for_previous_kernel(args_.stamp);
    if (first_router_tile() < plan_.router_tiles) request_row(input_row() + 2 * args_.hidden, args_.routed_by);
    request_row(input_row(), args_.in);
#pragma unroll 1
    for (int tile = first_router_tile(); tile < plan_.router_tiles; tile += gridDim.x) score_tile(ring, tile);
    wait_for_async_copies();
  }

  __device__ void request_row(uint32_t to, const Bf16* rows) const {
    const Bf16* row = rows + token_ * args_.hidden;
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < args_.hidden; column += 8 * blockDim.x) {
      async_copy(to + 2 * column, row + column);
    }
    commit_async_copies();
  }

  // The shared expert's gate is a matrix of its own if its type differs.
  __device__ bool is_lone_gate(int index) const { return index == args_.router[0].shape.row_tiles; }

  __device__ void request_router(WarpRing& ring, int index) const {
    const ExpertMatrix& router = args_.router[is_lone_gate(index) ? 1 : 0];
    const int tile = is_lone_gate(index) ? 0 : index;
    if (warp_ == kMaxKParts) prefetch_line(router.row_terms + tile * kTileRows);
    if (warp_ >= router.shape.k_parts) return;
    const int bytes = router.part_tiles * weight_tile_bytes(router.shape.packing);
    ring.start(weights_at(router, 0, tile) + warp_ * bytes, router.shape, bytes, 1);
    ring.prefetch_rest();
  }

  // A warp for each split-K part, as in any GEMM.
  __device__ void score_tile(WarpRing& ring, int index) const {
    const ExpertMatrix& router = args_.router[is_lone_gate(index) ? 1 : 0];
    const int row = (is_lone_gate(index) ? 0 : index * kTileRows) + lane_;
    const bool finishes = warp_ == kMaxKParts && lane_ < kTileRows && row < router.outputs;
    float* logit = sent_logits() + (is_lone_gate(index) ? shape_.experts : row);
    if (index != first_router_tile()) request_router(ring, index);
    wait_for_async_copies();
    __syncthreads();
    const RowTerms terms = finishes ? router.row_terms[row] : RowTerms{};
    const float scale = warp_ == kMaxKParts ? token_scale(args_.routed_by_scales, token_, lane_) : 0.0F;
    if (warp_ < router.shape.k_parts) {
      const uint32_t inputs = input_row() + 2 * (args_.hidden + warp_ * router.part_tiles * kTileCols);
      const float2 sums = ring.multiply(router.shape.packing, router.part_tiles, inputs);
      if (lane_ % 4 < 2) header().sums[warp_][lane_ / 4 + lane_ % 2 * 8] = lane_ % 2 == 0 ? sums.x : sums.y;
    }
    __syncthreads();
    if (!finishes) return;
    float sum = header().sums[0][lane_];
#pragma unroll
    for (int k_part = 1; k_part < kMaxKParts; ++k_part) {
      if (k_part < router.shape.k_parts) sum += header().sums[k_part][lane_];
    }
    send_word(logit, __float_as_uint(scale_and_bias(sum, terms, scale)));
  }

  // Stores each logit, and replaces its expert's bias in shared memory by the routing key.
  __device__ void receive_logits(int thread, int threads) const {
    const int count = args_.router[0].outputs + args_.router[1].outputs;
#pragma unroll 1
    for (int i = thread; i < count; i += threads) {
      const bool is_routed = i < shape_.experts;
      const float bias = is_routed ? at<float>(plan_.keys_offset)[i] : 0.0F;
      const float logit = __uint_as_float(receive_word(sent_logits() + i));
      at<float>(plan_.logits_offset)[i] = logit;
      if (is_routed) at<uint32_t>(plan_.keys_offset)[i] = routing_key(args_.routing, logit, bias, i);
    }
    sync_threads(kLogitsBarrier, threads);
  }

  __device__ int choose(int rounds) const {
    const uint32_t* keys = at<uint32_t>(plan_.keys_offset);
    return choose_experts(shape_.experts, rounds, lane_,
                          [=](int first) { return *reinterpret_cast<const uint4*>(keys + first); });
  }

  __device__ int place_of(int expert) const {
    return args_.places != nullptr ? __ldcg(args_.places + expert) : expert * args_.places_per_expert;
  }

  __device__ void run_up(const TileRun& run, int receivers) const {
    const ExpertMatrix& up = up_of(run.choice);
    const uint8_t* weights = weights_at(up, 0, run.first_tile);
    WarpRing ring(plan_.up, warp_);
    int place = 0;
    if (run.choice < shape_.active) {
      receive_logits(threadIdx.x, receivers);
      place = place_of(__shfl_sync(kFullWarp, choose(run.choice + 1), 31));
    }
    ring.start(weights + int64_t{place} * kPlaceBytes, up.shape, up.row_tile_bytes, run.tiles, warp_ == 0);
    const float scale = token_scale(args_.token_scales, token_, lane_);
    const RowTerms* row_terms = terms_at(up.row_terms, place) + run.first_tile * kTileRows;
    Bf16* exchange = sent_inner(run.choice) + 8 * run.first_tile + lane_ / 4;
#pragma unroll 1
    for (int tile = 0; tile < run.tiles; ++tile) {
      const TileTerms terms(row_terms + tile * kTileRows, lane_);
      const float2 sums = ring.multiply(up.shape.packing, up.shape.k_tiles, input_row());
      const float2 values = terms.finish(sums, scale);
      const float inner = apply_gate(values.x, values.y, args_.gate);
      const uint32_t pair = pack_bf16(inner, __shfl_down_sync(kFullWarp, inner, 4));
      if (lane_ % 8 == 0) send_word(exchange + 8 * tile, pair);
    }
  }

  // Run by the last warp, which has no gate and up. Lane r finds the place and weight of choice r.
  __device__ void prepare_down() const {
    const int expert = choose(shape_.active);
    const int place = lane_ < shape_.active ? place_of(expert) : 0;
    const float weight = weigh_experts(shape_, at<float>(plan_.logits_offset), expert, lane_);
    if (lane_ < plan_.choices) {
      header().places[lane_] = place;
      header().weights[lane_] = weight;
    }
    clear_exchange(exchange_half(header().exchange_half ^ 1), args_.exchange.half_bytes);
    // Once warp 0 has requested all its weights, prefetch down's. Memory would otherwise idle during the exchange.
    if (blockIdx.x < plan_.runs) sync_threads(kDrainedBarrier, 64);
    if (lane_ >= plan_.choices || down_tiles() <= 0) return;
    const ExpertMatrix& down = down_of(lane_);
    const int bytes = min(down_tiles() * down.row_tile_bytes, plan_.prefetch_bytes);
    if (bytes > 0) prefetch_to_l2(weights_at(down, place, first_down_tile()), bytes);
  }

  __device__ void run_down() const {
    const int columns = down_tiles() * kTileRows;
    const int team = warp_ / plan_.choices;
    const float2 first_ending = load_ending(threadIdx.x, columns);
    __syncthreads();
    // Not earlier: the next kernel's first loads would compete with this one's.
    allow_next_kernel();
    if (warp_ < plan_.down.warps) multiply_down(warp_ - team * plan_.choices, team);
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < round_up(columns, 32); column += blockDim.x) {
      finish_column(column, columns, column == threadIdx.x ? first_ending : load_ending(column, columns));
    }
  }

  // A team is one warp for each choice. Teams share the down tiles, and the receiving of each inner row. In the last
  // block a team may have no tiles.
  __device__ void multiply_down(int choice, int team) const {
    const ExpertMatrix& down = down_of(choice);
    const int place = header().places[choice];
    const int tiles = min(plan_.team_tiles, down_tiles() - team * plan_.team_tiles);
    const int skipped = tiles > 0 ? team * plan_.team_tiles : 0;
    WarpRing ring(plan_.down, warp_);
    ring.start(weights_at(down, place, first_down_tile() + skipped), down.shape, down.row_tile_bytes, tiles);
    const RowTerms* row_terms = terms_at(down.row_terms, place) + (first_down_tile() + skipped) * kTileRows;
    TileTerms terms(row_terms, lane_);
    const int row = plan_.inputs_offset + 2 * choice * plan_.inner_stride;
    const int first_unit = team * plan_.team_units;
    receive_units(at<uint4>(row) + first_unit, reinterpret_cast<const uint4*>(sent_inner(choice)) + first_unit,
                  min(plan_.team_units, down.shape.k_tiles * kTileCols / 8 - first_unit));
    if (plan_.down.warps > plan_.choices) sync_threads(kInnerRowsBarrier, 32 * plan_.down.warps);
    Bf16* outputs = at<Bf16>(plan_.outputs_offset) + (choice * down_tiles() + skipped) * kTileRows;
#pragma unroll 1
    for (int first = 0; first < tiles * kTileRows; first += kTileRows) {
      if (first > 0) terms = TileTerms(row_terms + first, lane_);
      const float2 sums = ring.multiply(down.shape.packing, down.shape.k_tiles, shared_address(dynamic_shared()) + row);
      const float2 values = terms.finish(sums, 1);
      if (lane_ % 4 < 2)
        outputs[first + lane_ / 4 + lane_ % 2 * 8] = round_to_bf16(lane_ % 2 == 0 ? values.x : values.y);
    }
  }

  // The residual and the norm's weight of one of the block's columns.
  __device__ float2 load_ending(int column, int columns) const {
    if (args_.norm_weight == nullptr || column >= columns) return {};
    const int at = first_down_tile() * kTileRows + column;
    return {args_.residual[token_ * args_.hidden + at], args_.norm_weight[at]};
  }

  // The same arithmetic as mix and normalize. Called by whole warps.
  __device__ void finish_column(int column, int columns, float2 ending) const {
    static_assert(kNormGroup == kTileRows);
    const Bf16* outputs = at<Bf16>(plan_.outputs_offset) + min(column, columns - 1);
    float mixed = 0;
    // Loads that need no branch go out together.
    constexpr int kAtOnce = 9;
#pragma unroll 1
    for (int first = 0; first < plan_.choices; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int choice = min(first + i, plan_.choices - 1);
        const float next = fmaf(header().weights[choice], widen(outputs[choice * columns]), mixed);
        mixed = choice == first + i ? next : mixed;
      }
    }
    const int index = token_ * args_.hidden + first_down_tile() * kTileRows + column;
    const bool is_branch = args_.norm_weight == nullptr;
    const float sum = is_branch ? mixed : ending.x + mixed;
    if (column < columns) args_.residual[index] = sum;
    if (is_branch) return;
    if (column < columns) args_.normalized[index] = round_to_bf16(sum * ending.y);
    const float squares = warp_sum<1, kNormGroup / 2>(sum * sum);
    if (column < columns && column % kNormGroup == 0) args_.square_sums[index / kNormGroup] = squares;
  }

  const MoeDecodeArgs& args_;
  const ExpertSchedule& plan_;
  const ExpertShape& shape_;
  const int token_ = args_.first_token + blockIdx.y;
  const int warp_ = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int lane_ = threadIdx.x % 32;
};

// The bounds leave a thread 80 registers, with which twelve warps fit beside a fused GEMV.
__global__ void __launch_bounds__(32 * kMostExpertWarps, 1) moe_decode(const __grid_constant__ MoeDecodeArgs args) {
  ExpertBlock(args).run();
}

}  // namespace

Kernel<MoeDecodeArgs> moe_decode_kernel() { return {moe_decode, kTma}; }

}  // namespace lockstep::cuda
