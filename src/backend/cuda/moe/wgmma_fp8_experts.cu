// The grouped GEMMs of an MoE layer on FP8 tensor cores, in the order of fp8_blocks.cuh. The tokens are the A operand,
// so four lanes hold all 128 inner values that an item gives a token, and quantise them with a scale of their own.
// Down multiplies that scale into the weights' block scale.
//
// An item's 256 weight rows are two halves. With more than 64 tokens, each warpgroup takes 64 tokens by both halves.
// With fewer, each takes one half. While one scales and adds its sums, the other has the tensor cores.
#include "backend/cuda/gemm/native/fp8_blocks.cuh"
#include "backend/cuda/gemm/native/quantize.cuh"
#include "backend/cuda/moe/grouped_producers.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kHalfRows = kItemRows / 2;
constexpr int kHalfTiles = kItemRowTiles / 2;
constexpr int kGroupTokens = kItemTokens / 2;

// Copies a warp's 16 staging rows, each of kUnits times 16 bytes, to their tokens' output rows.
template <int kUnits>
class RowCopier {
 public:
  static constexpr int kRoundTokens = 32 / kUnits;
  static constexpr int kRounds = 16 / kRoundTokens;
  struct Units {
    uint4 of_round[kRounds];
  };

  __device__ RowCopier(const ExpertGemm& gemm, const GroupedItem& item, int first_token, int first_byte)
      : tokens_(item.tokens - first_token - lane_ / kUnits) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int64_t row = item.output_rows[first_token + i * kRoundTokens + lane_ / kUnits];
      rows_[i] = gemm.out + row * gemm.out_stride + first_byte + lane_ % kUnits * 16;
    }
  }

  __device__ Units read(const uint8_t (&staging)[16][Fp8Scratch::kStagingRowBytes]) const {
    Units units;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      units.of_round[i] = reinterpret_cast<const uint4*>(staging[i * kRoundTokens + lane_ / kUnits])[lane_ % kUnits];
    }
    __syncwarp();
    return units;
  }

  __device__ void write(const Units& units, int offset = 0, bool is_live = true) const {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      store_if(is_live && i * kRoundTokens < tokens_, rows_[i] + offset, units.of_round[i]);
    }
  }

 private:
  const int lane_ = threadIdx.x % 32;
  const int tokens_;
  uint8_t* rows_[kRounds];
};

// One warp's share of an item: 16 tokens by kHalves halves. Lane 4 g + t holds tokens g and g + 8.
template <int kHalves>
class Fp8Share {
 public:
  __device__ Fp8Share(const GroupedArgs& args, GroupedPipeline& pipeline, int warp)
      : args_(args),
        pipeline_(pipeline),
        item_(pipeline.item()),
        scratch_(pipeline.scratch<Fp8Scratch>()),
        warp_(warp),
        first_half_(kHalves == 1 ? warp / 4 : 0),
        first_token_(16 * (kHalves == 1 ? warp % 4 : warp)) {}

  __device__ void run() {
    multiply();
    if (first_token_ >= item_.tokens) return;
    is_down(item_.gemm) ? store_outputs() : store_inner();
  }

 private:
  __device__ void multiply() {
    const bool has_token_scales = is_down(item_.gemm);
    const int steps = args_.plan.cuts[item_.gemm].steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline_.next_stage()) {
      const uint32_t inputs =
          descriptor_at(pipeline_.inputs() + first_token_ / kGroupTokens * kGroupTokens * kPanelBytes);
      const uint32_t weights =
          descriptor_at(shared_address(pipeline_.weights()) + first_half_ * kHalfRows * kPanelBytes);
      const StageScales& scales = scratch_.scales[pipeline_.stage()];
      pipeline_.wait_until_full();
      fence_async_proxy();
      BlockScale weight_scales[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) weight_scales[half] = scales.weights[first_half_ + half];
      const float first = has_token_scales ? scales.tokens[first_token_ + lane_ / 4] : 1.0F;
      const float second = has_token_scales ? scales.tokens[first_token_ + lane_ / 4 + 8] : 1.0F;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        float block[kHalfRows / 2];
        wgmma_fence();
        start_block(block, inputs, weights + half * kHalfRows * kPanelBytes / 16);
        wgmma_commit();
        wgmma_wait();
        const BlockScale scale = weight_scales[half];
        const float factors[4] = {scale.upper * first, scale.upper * second, scale.lower * first, scale.lower * second};
        if (half + 1 == kHalves) {
          barrier_arrive_after(__float_as_uint(factors[0]) | __float_as_uint(factors[3]), pipeline_.empty());
        }
        pin(block);
#pragma unroll
        for (int i = 0; i < kHalfRows / 2; ++i) total_[half][i] = fmaf(block[i], factors[i / 2 % 4], total_[half][i]);
        pin(total_[half]);
      }
    }
  }

  // The scales of the lane's two rows in the first or the last eight of a row tile.
  __device__ float2 row_scales(int half, int tile, int eighth) const {
    const int row = (first_half_ + half) * kHalfRows + tile * kTileRows + 8 * eighth + lane_ % 4 * 2;
    return *reinterpret_cast<const float2*>(item_.row_scales + row);
  }

  // The largest magnitudes among the 128 inner values of each of the lane's tokens.
  __device__ void find_peaks(const Sixteen (&inner)[2][kHalves], uint32_t (&peaks)[2]) const {
    auto& shared = scratch_.peaks[pipeline_.slot()];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      peaks[i] = max(inner[i][0].peak(), inner[i][kHalves - 1].peak());
      peaks[i] = max(peaks[i], __shfl_xor_sync(kFullWarp, peaks[i], 1));
      peaks[i] = max(peaks[i], __shfl_xor_sync(kFullWarp, peaks[i], 2));
      if (kHalves == 1) shared[first_half_][first_token_ + lane_ / 4 + 8 * i] = peaks[i];
    }
    if constexpr (kHalves == 1) {
      sync_threads(1 + warp_ % 4, 64);
#pragma unroll
      for (int i = 0; i < 2; ++i) peaks[i] = max(peaks[i], shared[first_half_ ^ 1][first_token_ + lane_ / 4 + 8 * i]);
    }
  }

  __device__ void apply_gates(Sixteen (&inner)[2][kHalves]) const {
    const float* token_scales = item_.token_scales + first_token_ + lane_ / 4;
    const float scales[2] = {token_scales[0], token_scales[8]};
#pragma unroll
    for (int index = 0; index < kHalves * kHalfTiles; ++index) {
      const int half = index / kHalfTiles;
      const int tile = index % kHalfTiles;
      const float2 gate = row_scales(half, tile, 0);
      const float2 up = row_scales(half, tile, 1);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float* sums = total_[half] + 8 * tile + 2 * i;
        const float low = apply_gate(scale_and_bias(sums[0], {gate.x}, scales[i]),
                                     scale_and_bias(sums[4], {up.x}, scales[i]), args_.gate);
        const float high = apply_gate(scale_and_bias(sums[1], {gate.y}, scales[i]),
                                      scale_and_bias(sums[5], {up.y}, scales[i]), args_.gate);
        inner[i][half].pairs[tile] = pack_bf16(low, high);
      }
    }
  }

  // Past the matrix's last row TMA gave zeros, which pad the inner row to a whole panel.
  __device__ void store_inner() const {
    const ExpertGemm& gemm = args_.gemms[item_.gemm];
    Sixteen inner[2][kHalves];
    apply_gates(inner);
    uint32_t peaks[2];
    find_peaks(inner, peaks);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane_ / 4 + 8 * i;
      const float scale = row_scale(peaks[i], kE4m3Max);
      const float factor = 1 / scale;
      auto* staged = reinterpret_cast<uint16_t*>(scratch_.staging[warp_][token]) + lane_ % 4;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const uint4 codes = inner[i][half].to_fp8(factor);
        const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int tile = 0; tile < kHalfTiles; ++tile) {
          staged[4 * (half * kHalfTiles + tile)] = words[tile / 2] >> 16 * (tile % 2);
        }
      }
      if (lane_ % 4 == 0 && first_half_ == 0 && first_token_ + token < item_.tokens) {
        const int64_t row = item_.output_rows[first_token_ + token];
        gemm.inner_scales[row * (gemm.out_stride / kPanelBytes) + item_.row_block] = scale;
      }
    }
    const int first_byte = item_.row_block * kPanelBytes + first_half_ * kPanelBytes / 2;
    const RowCopier<4 * kHalves> copier(gemm, item_, first_token_, first_byte);
    copier.write(copier.read(scratch_.staging[warp_]));
  }

  // Shared memory answers slowly beside the other warpgroup's wgmma, so each phase sends all its requests at once.
  __device__ void store_outputs() const {
    constexpr int kTileBytes = kTileRows * sizeof(Bf16);
    constexpr int kPanelTiles = kPanelBytes / kTileBytes;
    constexpr int kTiles = kHalves * kHalfTiles;
    using Copier = RowCopier<kPanelBytes / 16>;
    const ExpertGemm& gemm = args_.gemms[item_.gemm];
    const int first_tile = item_.row_block * kItemRowTiles + first_half_ * kHalfTiles;
    const int tiles = gemm.shape.row_tiles - first_tile;
    uint32_t pairs[kTiles][4];
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int half = i / 4 / kHalfTiles;
      const float2 scales = row_scales(half, i / 4 % kHalfTiles, i / 2 % 2);
      const float* sums = total_[half] + 2 * i % (kHalfRows / 2);
      pairs[i / 4][i % 4] = pack_bf16(sums[0] * scales.x, sums[1] * scales.y);
    }
    const Copier copier(gemm, item_, first_token_, first_tile * kTileBytes);
    const uint32_t staging = shared_address(scratch_.staging[warp_][lane_ % 16]) + lane_ / 16 * 16;
    Copier::Units units[kTiles / kPanelTiles];
#pragma unroll
    for (int first = 0; first < kTiles; first += kPanelTiles) {
#pragma unroll
      for (int i = 0; i < kPanelTiles; ++i) store_four_matrices(staging + i * kTileBytes, pairs[first + i]);
      units[first / kPanelTiles] = copier.read(scratch_.staging[warp_]);
    }
#pragma unroll
    for (int first = 0; first < kTiles; first += kPanelTiles) {
      copier.write(units[first / kPanelTiles], first * kTileBytes, first < tiles);
    }
  }

  const GroupedArgs& args_;
  GroupedPipeline& pipeline_;
  const GroupedItem& item_;
  Fp8Scratch& scratch_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  const int first_half_;
  const int first_token_;
  float total_[kHalves][kHalfRows / 2] = {};
};

__global__ void __launch_bounds__(32 * Fp8Scratch::kWarps + 128, 1)
    fp8_experts(const __grid_constant__ GroupedArgs args) {
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  GroupedPipeline pipeline(args);
  pipeline.initialize(Fp8Scratch::kWarps);
  if (warp >= Fp8Scratch::kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    feed_consumers<true>(args, pipeline, warp % 4);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    wait_for_previous_kernel(args.stamp);
    for (; pipeline.wait_for_item(); pipeline.finish_item()) {
      if (__shfl_sync(kFullWarp, pipeline.item().tokens, 0) > kGroupTokens) {
        Fp8Share<2>(args, pipeline, warp).run();
      } else {
        Fp8Share<1>(args, pipeline, warp).run();
      }
    }
  }
}

}  // namespace

Kernel<GroupedArgs> fp8_experts_kernel() { return {fp8_experts, kTma | kFp8Wgmma}; }

}  // namespace lockstep::cuda
