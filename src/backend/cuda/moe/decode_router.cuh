// The first phase of MoE decode. A warp multiplies one split-K part of one of the router's row tiles, and sends its raw
// sums to all blocks. Each block adds the parts for itself, and any of its warps can then repeat the top-k.
#pragma once

#include "backend/cuda/moe/decode_block.cuh"
#include "backend/cuda/moe/decode_gemv.cuh"
#include "backend/cuda/moe/routing.cuh"

namespace lockstep::cuda {

class RouterSender : ExpertBlock {
 public:
  __device__ explicit RouterSender(const ExpertBlock& block) : ExpertBlock(block), ring_(plan.router, warp) {
    // From the last block down, because those have the fewest runs of gate and up.
    item_ = warp < plan.router.warps ? (warp + 1) * gridDim.x - 1 - blockIdx.x : plan.router_items;
    if (item_ < plan.router_items) request();
  }

  template <PackingSet kPackings>
  __device__ __forceinline__ void run() {
#pragma unroll 1
    while (item_ < plan.router_items) {
      multiply<kPackings>();
      item_ += plan.router.warps * gridDim.x;
      if (item_ < plan.router_items) request();
    }
  }

 private:
  // The shared expert's gate is a matrix of its own if its type differs.
  __device__ bool is_lone_gate() const { return item_ >= plan.lone_gate_item; }
  __device__ const ExpertMatrix& router() const { return args.router[is_lone_gate() ? 1 : 0]; }
  __device__ int own_item() const { return item_ - (is_lone_gate() ? plan.lone_gate_item : 0); }

  __device__ void request() {
    ring_.describe(router().piece_bytes, router().part_bytes, 1);
    ring_.start(router().weight_tiles + own_item() * router().part_bytes);
    ring_.prefetch_rest();
  }

  // A warp fetches the columns of its own part, so it waits for no other.
  template <PackingSet kPackings>
  __device__ __forceinline__ void multiply() {
    const ExpertMatrix& matrix = router();
    const int tile = own_item() / matrix.shape.k_parts;
    const int k_part = own_item() - tile * matrix.shape.k_parts;
    const int k_tiles = matrix.part_tiles;
    const int columns = k_tiles * kTileCols;
    const int row = tile * kTileRows + lane / 4;
    const int rows_left = lane % 4 < plan.copies ? matrix.outputs - row : 0;
    float* sums = settled(sent_sums(lane % 4) + k_part * plan.logits + (is_lone_gate() ? shape.experts : 0) + row);
    const Bf16* from = settled(args.routed_by + (token * args.hidden + k_part * columns + 8 * lane));
    const uint32_t inputs = shared_address(dynamic_shared()) + plan.router_inputs_offset + warp * plan.router_row_bytes;
    // The shuffle keeps this arithmetic ahead of the wait.
    const uint32_t to = __shfl_sync(kFullWarp, inputs + 16 * lane, lane);
    const auto request_inputs = [&] {
      if (8 * lane < columns) async_copy(to, from);
#pragma unroll 1
      for (int first = 256; first < columns; first += 256) {
        if (first + 8 * lane < columns) async_copy(to + 2 * first, from + first);
      }
      commit_async_copies();
    };
    // Without dependent launch the inputs are ready, and can travel while the weights do.
    if constexpr (kIsAmpere) request_inputs();
    visit_weight_tile_in<kPackings>(
        matrix.shape.packing, [&]<class WeightTile>(WeightTile) __attribute__((always_inline)) {
          const float2 raw = multiply_row_tile<WeightTile>(ring_, k_tiles, inputs, true, [&] {
            wait_for_previous_kernel();
            if constexpr (!kIsAmpere) request_inputs();
            wait_for_async_copies();
            __syncwarp();
          });
          if (rows_left > 0) send_word(sums, __float_as_uint(raw.x));
          if (rows_left > 8) send_word(sums + 8, __float_as_uint(raw.y));
        });
  }

  WarpRing ring_;
  int item_;
};

// A thread for each logit. It stores the logit and its expert's routing key in shared memory.
class RouterReceiver : ExpertBlock {
 public:
  __device__ RouterReceiver(const ExpertBlock& block, int first_logit) : ExpertBlock(block), first_(first_logit) {
    prepare();
  }

  __device__ void run(int threads, float scale) {
#pragma unroll 1
    while (first_ < plan.keys) {
      uint32_t words[kMaxKParts];
      receive_strided(words, from_, plan.logits, k_parts_);
      float sum = __uint_as_float(words[0]);
#pragma unroll
      for (int part = 1; part < kMaxKParts; ++part) sum = part < k_parts_ ? sum + __uint_as_float(words[part]) : sum;
      const float logit = scale_and_bias(sum, terms_, scale);
      const int index = first_ + lane;
      shared_at<float>(plan.logits_offset)[index] = logit;
      shared_at<uint32_t>(plan.keys_offset)[index] =
          index < shape.experts ? routing_key(args.routing, logit, bias_, index) : 0;
      first_ += threads;
      if (first_ < plan.keys) prepare();
    }
  }

 private:
  __device__ void prepare() {
    const int index = first_ + lane;
    const int lone = index - args.router[0].outputs;
    const bool is_live = lone < args.router[1].outputs;
    k_parts_ = lone < 0 ? args.router[0].shape.k_parts : is_live ? args.router[1].shape.k_parts : 0;
    if (is_live) terms_ = *(lone < 0 ? args.router[0].row_terms + index : args.router[1].row_terms + lone);
    if (args.routing.bias != nullptr && index < shape.experts) bias_ = args.routing.bias[index];
    from_ = settled(sent_sums(own_copy()) + index);
  }

  int first_;
  int k_parts_ = 0;
  RowTerms terms_;
  float bias_ = 0;
  const float* from_ = nullptr;
};

}  // namespace lockstep::cuda
