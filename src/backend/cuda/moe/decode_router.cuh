// The first phase of MoE decode. Blocks share out the router's row tiles, with a warp for each split-K part as in any
// GEMM, and one more that adds the parts and sends the logits to all blocks. Any warp can then repeat the top-k.
#pragma once

#include "backend/cuda/gemm/token_scales.cuh"
#include "backend/cuda/moe/decode_block.cuh"
#include "backend/cuda/moe/decode_gemv.cuh"
#include "backend/cuda/moe/routing.cuh"

namespace lockstep::cuda {

class DecodeRouter : ExpertBlock {
 public:
  __device__ explicit DecodeRouter(const ExpertBlock& block) : ExpertBlock(block) {}

  __device__ void load_bias() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan.keys; i += blockDim.x) {
      shared_at<float>(plan.keys_offset)[i] =
          args.routing.bias != nullptr && i < shape.experts ? args.routing.bias[i] : 0;
    }
  }

  // Each warp waits for the previous kernel as late as it can.
  __device__ __forceinline__ void send_logits() const {
    if (warp > kMaxKParts) return;
    WarpRing ring(plan.router, warp);
#pragma unroll 1
    for (int index = first_tile(); index < plan.router_tiles; index += gridDim.x) {
      // The shared expert's gate is a matrix of its own if its type differs.
      const bool is_lone_gate = index == args.router[0].shape.row_tiles;
      const ExpertMatrix& router = args.router[is_lone_gate ? 1 : 0];
      const int tile = is_lone_gate ? 0 : index;
      if (index != first_tile()) sync_threads(kRouterBarrier, kThreads);
      if (warp == kMaxKParts) {
        finish_tile(router, tile, is_lone_gate ? shape.experts : 0);
      } else {
        if (warp < router.shape.k_parts) multiply_part(ring, router, tile);
        arrive_threads(kPartsBarrier, kThreads);
      }
    }
  }

  // Stores each logit, and replaces its expert's bias in shared memory by the routing key.
  __device__ void receive_logits(int thread, int threads) const {
    const int count = args.router[0].outputs + args.router[1].outputs;
#pragma unroll 1
    for (int i = thread; i < count; i += threads) {
      const bool is_routed = i < shape.experts;
      const float bias = is_routed ? shared_at<float>(plan.keys_offset)[i] : 0.0F;
      const float logit = __uint_as_float(receive_word(sent_logits() + i));
      shared_at<float>(plan.logits_offset)[i] = logit;
      if (is_routed) shared_at<uint32_t>(plan.keys_offset)[i] = routing_key(args.routing, logit, bias, i);
    }
    sync_threads(kLogitsBarrier, threads);
  }

  __device__ int choose(int rounds) const {
    const uint32_t* keys = shared_at<uint32_t>(plan.keys_offset);
    return choose_experts(shape.experts, rounds, lane,
                          [=](int first) { return *reinterpret_cast<const uint4*>(keys + first); });
  }

  __device__ int place_of(int expert) const {
    return args.places != nullptr ? __ldcg(args.places + expert) : expert * args.places_per_expert;
  }

 private:
  static constexpr int kThreads = 32 * (kMaxKParts + 1);

  __device__ int first_tile() const {
    const int tile = static_cast<int>(blockIdx.x) - plan.first_router_block;
    return tile < 0 ? tile + plan.blocks : tile;
  }

  // A warp fetches the columns of its own part, so it waits for no other.
  __device__ __forceinline__ void multiply_part(WarpRing& ring, const ExpertMatrix& router, int tile) const {
    ring.describe(router.piece_bytes, router.part_bytes, 1);
    ring.start(router.weight_tiles + (tile * router.row_tile_bytes + warp * router.part_bytes));
    ring.prefetch_rest();
    const int k_tiles = router.part_tiles;
    const int columns = k_tiles * kTileCols;
    const Bf16* row = settled(args.routed_by + (token * args.hidden + warp * columns + 8 * lane));
    const uint32_t inputs = input_row() + 2 * (args.hidden + warp * columns);
    float* sum = &header().sums[warp][lane / 4 + lane % 2 * 8];
    visit_weight_tile(
        router.shape.packing, [&]<class WeightTile>(WeightTile) __attribute__((always_inline)) {
          wait_for_previous_kernel();
#pragma unroll 1
          for (int column = 8 * lane; column < columns; column += 256, row += 256) async_copy(inputs + 2 * column, row);
          commit_async_copies();
          wait_for_async_copies();
          __syncwarp();
          const float2 sums = multiply_row_tile<WeightTile>(ring, k_tiles, inputs);
          if (lane % 4 < 2) *sum = lane % 2 == 0 ? sums.x : sums.y;
        });
  }

  __device__ void finish_tile(const ExpertMatrix& router, int tile, int first_logit) const {
    const int row = tile * kTileRows + lane % kTileRows;
    const bool sends = lane < kTileRows && row < router.outputs;
    const RowTerms terms = router.row_terms[row];
    const int k_parts = router.shape.k_parts;
    float* logit = settled(sent_logits() + first_logit + row);
    wait_for_previous_kernel();
    const float scale = token_scale_by_eight(args.routed_by_scales, token);
    sync_threads(kPartsBarrier, kThreads);
    float parts[kMaxKParts];
#pragma unroll
    for (int k_part = 0; k_part < kMaxKParts; ++k_part) parts[k_part] = header().sums[k_part][lane % kTileRows];
    float sum = parts[0];
#pragma unroll
    for (int k_part = 1; k_part < kMaxKParts; ++k_part) sum = k_part < k_parts ? sum + parts[k_part] : sum;
    if (sends) send_word(logit, __float_as_uint(scale_and_bias(sum, terms, scale)));
  }
};

}  // namespace lockstep::cuda
