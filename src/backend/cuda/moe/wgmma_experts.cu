// The grouped GEMMs of an MoE layer with BF16 inputs, in the order of GemmShape with one split-K part. Each of sixteen
// warps expands one row tile into registers as the A operand, and the item's tokens, rounded up to 16, are the B
// operand. The four warpgroups drift apart, so some expand or store while another has the tensor cores.
#include <type_traits>

#include "backend/cuda/moe/grouped_producers.cuh"
#include "backend/cuda/runtime/wgmma.cuh"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

// clang-format off
#define LOCKSTEP_NAMES_24 LOCKSTEP_NAMES_16 ",%22,%23,%24,%25,%26,%27,%28,%29"
#define LOCKSTEP_NAMES_40 LOCKSTEP_NAMES_32 ",%38,%39,%40,%41,%42,%43,%44,%45"
#define LOCKSTEP_NAMES_48 LOCKSTEP_NAMES_40 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define LOCKSTEP_NAMES_56 LOCKSTEP_NAMES_48 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define LOCKSTEP_SUMS_24(i) LOCKSTEP_SUMS_16(i), LOCKSTEP_SUMS_8(i + 16)
#define LOCKSTEP_SUMS_40(i) LOCKSTEP_SUMS_32(i), LOCKSTEP_SUMS_8(i + 32)
#define LOCKSTEP_SUMS_48(i) LOCKSTEP_SUMS_32(i), LOCKSTEP_SUMS_16(i + 32)
#define LOCKSTEP_SUMS_56(i) LOCKSTEP_SUMS_32(i), LOCKSTEP_SUMS_24(i + 32)
// `inputs` is the low half of a descriptor, so that stepping it needs no 64-bit adds. The sums start at %6.
#define LOCKSTEP_TOKENS_WGMMA(tokens, sums) \
  __device__ inline void add_step(float (&d)[sums], uint32_t (&a)[4], uint32_t inputs) { \
    uint32_t high = swizzled_tile_descriptor(0) >> 32; \
    asm volatile("{.reg .b64 b; mov.b64 b, {%4, %5};" \
                 "wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32.bf16.bf16 {" LOCKSTEP_NAMES_##sums "}," \
                 "{%0, %1, %2, %3}, b, 1, 1, 1, 0;}" \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+r"(inputs), "+r"(high), LOCKSTEP_SUMS_##sums(0)); \
  }
LOCKSTEP_TOKENS_WGMMA(16, 8)
LOCKSTEP_TOKENS_WGMMA(32, 16)
LOCKSTEP_TOKENS_WGMMA(48, 24)
LOCKSTEP_TOKENS_WGMMA(64, 32)
LOCKSTEP_TOKENS_WGMMA(80, 40)
LOCKSTEP_TOKENS_WGMMA(96, 48)
LOCKSTEP_TOKENS_WGMMA(112, 56)
LOCKSTEP_TOKENS_WGMMA(128, 64)
// clang-format on

constexpr int kFewTokens = 8;
using Sums = float[kItemTokens / 2];

// Multiplies by 16 * `sixteens` tokens, which lies from kLeast to kMost. The search is a tree of uniform branches.
template <int kLeast, int kMost>
__device__ __forceinline__ void multiply_panel(Sums& all, uint32_t (&weights)[4][4], uint32_t inputs, int sixteens) {
  if constexpr (kLeast == kMost) {
    auto& sums = reinterpret_cast<float(&)[8 * kMost]>(all);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) add_step(sums, weights[step], inputs + 2 * step);
    wgmma_commit();
    wgmma_wait();
    pin(sums);
  } else if (constexpr int kMiddle = kLeast == 1 ? 1 : (kLeast + kMost) / 2; sixteens <= kMiddle) {
    multiply_panel<kLeast, kMiddle>(all, weights, inputs, sixteens);
  } else {
    multiply_panel<kMiddle + 1, kMost>(all, weights, inputs, sixteens);
  }
}

template <class WeightTile>
__device__ __forceinline__ void multiply_item(const GroupedArgs& args, GroupedPipeline& pipeline, int panels,
                                              int sixteens, int warp, Sums& sums) {
  constexpr int kPanels = grouped_stage_panels(WeightTile::kPacking);
#pragma unroll 1
  for (; panels > 0; panels -= kPanels, pipeline.next_stage()) {
    const auto first_inputs = static_cast<uint32_t>(swizzled_tile_descriptor(pipeline.inputs()));
    pipeline.wait_until_full();
    fence_async_proxy();
    WeightTile tiles[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      tiles[i].load(pipeline.weights() + (warp * kPanels + i) * WeightTile::kBytes, threadIdx.x % 32);
    }
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      if (i > 0 && i >= panels) break;
      uint32_t weights[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        tiles[i].expand(step, weights[step]);
        pin(weights[step]);
      }
      const uint32_t inputs = first_inputs + i * args.plan.tile_tokens * (kPanelBytes / 16);
      multiply_panel<1, kItemTokens / 16>(sums, weights, inputs, sixteens);
    }
    if (threadIdx.x % 32 == 0) barrier_arrive(pipeline.empty());
  }
}

// The same sums through mma.sync, for up to kFewTokens. Its warps need not wait for one another.
template <class WeightTile>
__device__ __forceinline__ void multiply_few(const GroupedArgs& args, GroupedPipeline& pipeline, int panels, int warp,
                                             Sums& sums) {
  constexpr int kPanels = grouped_stage_panels(WeightTile::kPacking);
  const int lane = threadIdx.x % 32;
  const uint32_t offset = lane % 8 * kPanelBytes + (lane / 8 ^ lane % 8) * 16;
  auto& own = reinterpret_cast<float(&)[4]>(sums);
  const auto add_tile = [&](const WeightTile& tile, uint32_t inputs) {
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      uint32_t weights[2][4];
      tile.expand(step, weights[0]);
      tile.expand(step + 1, weights[1]);
      uint32_t tokens[4];
      load_matrices(tokens, inputs + (offset ^ 32 * step));
      mma_bf16(own, weights[0], tokens[0], tokens[1]);
      mma_bf16(own, weights[1], tokens[2], tokens[3]);
    }
  };
#pragma unroll 1
  for (; panels > 0; panels -= kPanels, pipeline.next_stage()) {
    pipeline.wait_until_full();
    WeightTile tiles[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      tiles[i].load(pipeline.weights() + (warp * kPanels + i) * WeightTile::kBytes, lane);
    add_tile(tiles[0], pipeline.inputs());
    if (kPanels > 1 && panels > 1)
      add_tile(tiles[kPanels - 1], pipeline.inputs() + args.plan.tile_tokens * kPanelBytes);
    barrier_arrive_after(__float_as_uint(own[0]), pipeline.empty());
  }
}

// Turns the warp's sums into BF16, sixteen tokens at a time. A token gets 8 inner values, or 16 outputs of down.
template <bool kGated, bool kBiased>
__device__ __forceinline__ void store_item(const GroupedArgs& args, const GroupedPipeline& pipeline, int warp,
                                           const Sums& sums) {
  constexpr int kUnits = kGated ? 1 : 2;
  const GroupedItem& item = pipeline.item();
  const ExpertGemm& gemm = args.gemms[item.gemm];
  const int lane = threadIdx.x % 32;
  const int tokens = item.tokens;
  const int row_tile = item.row_block * kItemRowTiles + warp;
  if (row_tile >= gemm.shape.row_tiles) return;
  RowTerms terms[2] = {{item.row_scales[warp * kTileRows + lane / 4]},
                       {item.row_scales[warp * kTileRows + lane / 4 + 8]}};
  if constexpr (kBiased) {
    // Past L1, because an offloaded expert may have just been fetched.
    const RowTerms* own = terms_at(gemm.row_terms, item.place) + row_tile * kTileRows + lane / 4;
    terms[0].bias = __ldcg(&own[0].bias);
    terms[1].bias = __ldcg(&own[8].bias);
  }
  const auto output = [](float sum, RowTerms row) { return kBiased ? scale_and_bias(sum, row, 1) : sum * row.scale; };
  auto* staging = reinterpret_cast<uint4*>(pipeline.scratch<ExpandedScratch>().staging[warp]);
  const int stride = gemm.out_stride;
  uint8_t* out = gemm.out + 16 * (row_tile * kUnits + lane % kUnits);
#pragma unroll
  for (int first = 0; first < kItemTokens; first += 16) {
    if (first >= tokens) break;
    uint32_t pairs[2][2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float* own = sums + first / 2 + 4 * n;
      if constexpr (kGated) {
        const float2 scale = *reinterpret_cast<const float2*>(item.token_scales + first + 8 * n + lane % 4 * 2);
        pairs[n][0] = pack_bf16(
            apply_gate(scale_and_bias(own[0], terms[0], scale.x), scale_and_bias(own[2], terms[1], scale.x), args.gate),
            apply_gate(scale_and_bias(own[1], terms[0], scale.y), scale_and_bias(own[3], terms[1], scale.y),
                       args.gate));
      } else {
        pairs[n][0] = pack_bf16(output(own[0], terms[0]), output(own[1], terms[0]));
        pairs[n][1] = pack_bf16(output(own[2], terms[1]), output(own[3], terms[1]));
      }
    }
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      store_matrices_transposed(shared_address(staging + lane % 16 * kUnits + unit), pairs[0][unit], pairs[1][unit]);
    }
    __syncwarp();
    const int token = first + lane / kUnits % 16;
    store_if(lane < 16 * kUnits && token < tokens, out + int64_t{item.output_rows[token]} * stride, staging[lane]);
    __syncwarp();
  }
}

__device__ __forceinline__ void consume_item(const GroupedArgs& args, GroupedPipeline& pipeline, int warp) {
  const int gemm = __shfl_sync(kFullWarp, pipeline.item().gemm, 0);
  const int tokens = __shfl_sync(kFullWarp, pipeline.item().tokens, 0);
  const int panels = args.plan.cuts[gemm].panels;
  Sums sums = {};
  visit_weight_tile(
      args.gemms[gemm].shape.packing, [&]<class WeightTile>(WeightTile) __attribute__((always_inline)) {
        if (tokens <= kFewTokens) {
          multiply_few<WeightTile>(args, pipeline, panels, warp, sums);
        } else {
          multiply_item<WeightTile>(args, pipeline, panels, ceil_div(tokens, 16), warp, sums);
        }
      });
  const auto store = [&]<bool kGated>(std::bool_constant<kGated>) __attribute__((always_inline)) {
    if (args.is_biased) return store_item<kGated, true>(args, pipeline, warp, sums);
    store_item<kGated, false>(args, pipeline, warp, sums);
  };
  is_down(gemm) ? store(std::false_type()) : store(std::true_type());
}

__global__ void __launch_bounds__(32 * ExpandedScratch::kWarps + 128, 1)
    expanded_experts(const __grid_constant__ GroupedArgs args) {
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  GroupedPipeline pipeline(args);
  pipeline.initialize(ExpandedScratch::kWarps);
  if (warp >= ExpandedScratch::kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    feed_consumers<false>(args, pipeline, warp % 4);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    wait_for_previous_kernel(args.stamp);
    for (; pipeline.wait_for_item(); pipeline.finish_item()) consume_item(args, pipeline, warp);
  }
}

}  // namespace

Kernel<GroupedArgs> expanded_experts_kernel() { return {expanded_experts, kTma | kWgmma}; }

}  // namespace lockstep::cuda
