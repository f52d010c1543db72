// MoE decode for native FP8 experts, in the order of fp8_blocks.cuh. decode_layer.cuh describes it. The token has one
// scale, and an inner row one for each block of 128 columns.
//
// The weights reach the wgmma through registers, so the four warps of a warpgroup can each have a ring and an expert of
// their own. They share the other operand, which lies as [16 columns][row]: it is the token for gate and up, and for
// down their four inner rows, of whose sums each warp keeps its own.
#include "backend/cuda/gemm/native/fp8_blocks.cuh"
#include "backend/cuda/gemm/native/quantize.cuh"
#include "backend/cuda/moe/decode_layer.cuh"

namespace lockstep::cuda {
namespace {

__device__ void wgmma_fp8(float (&d)[4], const uint32_t (&weights)[4], uint32_t inputs, int accumulate) {
  asm volatile(
      "{.reg .pred keep; setp.ne.b32 keep, %9, 0; .reg .b64 b; mov.b64 b, {%8, 0};"
      "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0,%1,%2,%3}, {%4,%5,%6,%7}, b, keep, 1, 1;}"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(inputs), "r"(accumulate));
}

// The block scales of a run, in order. Lane l holds number l of this 32 and of the next. Like TileTerms they bypass L1.
class RunScales {
 public:
  __device__ RunScales(const BlockScale* first, int count)
      : first_(reinterpret_cast<const float2*>(first)), count_(count), ahead_(load(0)) {}

  __device__ float2 next() {
    if (index_ % 32 == 0) {
      held_ = ahead_;
      ahead_ = load(index_ + 32);
    }
    const int lane = index_++ % 32;
    return {__shfl_sync(kFullWarp, held_.x, lane), __shfl_sync(kFullWarp, held_.y, lane)};
  }

 private:
  __device__ float2 load(int index) const {
    index += threadIdx.x % 32;
    return index < count_ ? __ldcg(first_ + index) : float2{};
  }

  const float2* first_;
  int count_;
  int index_ = 0;
  float2 ahead_;
  float2 held_ = {};
};

class Fp8Gemv {
 public:
  static constexpr PackingSet kRouterPackings = kAnyPacking;
  static constexpr bool kInWarpgroups = true;

  template <class Work>
  __device__ static void visit(Packing /*packing*/, Work work) {
    work(std::type_identity<Fp8Gemv>{});
  }

  // The first four warps that fetched the input quantise it, while the router's sums are on the way.
  __device__ static void ready_input(const ExpertBlock& block) {
    constexpr int kThreads = 128;
    if (block.warp >= block.plan.router.warps + kThreads / 32) return;
    const int thread = threadIdx.x - 32 * block.plan.router.warps;
    const Bf16* row = shared_at<Bf16>(block.plan.inputs_offset);
    const int hidden = block.args.hidden;
    Sixteen values;
    uint32_t peak = 0;
#pragma unroll 4
    for (int column = block.lane * Sixteen::kCols; column < hidden; column += 32 * Sixteen::kCols) {
      values.load(row + column);
      peak = max(peak, values.peak());
    }
    const float scale = row_scale(__reduce_max_sync(kFullWarp, peak), kE4m3Max);
    const int padded = round_up(hidden, kFp8BlockCols);
#pragma unroll 1
    for (int column = thread * Sixteen::kCols; column < padded; column += kThreads * Sixteen::kCols) {
      values = {};
      if (column < hidden) values.load(row + column);
      *shared_at<uint4>(block.plan.inputs_offset + 2 * hidden + column) = values.to_fp8(1 / scale);
    }
    fence_async_proxy();
    if (thread == 0) block.header().token_scale *= scale;
  }

  __device__ Fp8Gemv(const ExpertBlock& block, const ExpertMatrix& matrix, int place, const TileRun& run)
      : block_(block),
        blocks_(matrix.shape.k_tiles / 2),
        columns_(run.tiles > 0 ? matrix.inputs : 0),
        choice_(run.choice),
        scales_(at_place(matrix.block_scales, place) + run.first_tile * blocks_, run.tiles * blocks_) {}

  __device__ float2 multiply_input(WarpRing& ring, bool is_live) {
    return multiply<false>(ring, is_live, block_.args.up[0].shape.k_tiles / 2,
                           block_.input_row() + 2 * block_.args.hidden);
  }

  // Eight lanes take a block.
  __device__ void receive_inner(int /*team*/) const {
    const Bf16* row = block_.sent_inner(block_.own_copy(), choice_);
    uint4* codes = shared_at<uint4>(inner_offset()) + block_.warp % 4;
#pragma unroll 1
    for (int unit = block_.lane; (unit - block_.lane) * Sixteen::kCols < columns_; unit += 32) {
      Sixteen values;
      if (unit * Sixteen::kCols < columns_) receive_words(values.pairs, row + unit * Sixteen::kCols);
      __syncwarp();
      uint32_t peak = values.peak();
#pragma unroll
      for (int bit = 1; bit < 8; bit *= 2) peak = max(peak, __shfl_xor_sync(kFullWarp, peak, bit));
      const float scale = row_scale(peak, kE4m3Max);
      if (unit / 8 >= blocks_) continue;
      codes[4 * unit] = values.to_fp8(1 / scale);
      inner_scales()[unit / 8] = scale;
    }
    fence_async_proxy();
    sync_threads(kInnerRowsBarrier + block_.warp / 4, 128);
  }

  __device__ float2 multiply_inner(WarpRing& ring, bool is_live, bool is_first, int team) {
    if (is_first) receive_inner(team);
    return multiply<true>(ring, is_live, block_.plan.inner_blocks, shared_address(dynamic_shared()) + inner_offset());
  }

 private:
  __device__ int down_warp() const { return block_.warp - block_.plan.down.first_warp; }
  __device__ int inner_offset() const {
    return block_.plan.inner_offset + down_warp() / 4 * 4 * block_.plan.inner_blocks * kFp8BlockCols;
  }
  __device__ float* inner_scales() const {
    return shared_at<float>(block_.plan.inner_scales_offset) + down_warp() * block_.plan.inner_blocks;
  }

  // The wgmma reads later columns as further rows, up to eight. Their sums are dropped.
  template <bool kIsInner>
  __device__ float2 multiply(WarpRing& ring, bool is_live, int group_blocks, uint32_t rows) {
    constexpr int kRows = kIsInner ? 4 : 1;
    const int lane = block_.lane;
    const int own_row = block_.warp % kRows;
    uint32_t inputs = descriptor_at(rows, kRows);
    float2 total = {};
#pragma unroll 1
    for (int block = 0; block < group_blocks; ++block, inputs += 8 * kRows) {
      const bool is_own = is_live && block < blocks_;
      float2 scale = {};
      // A warp with nothing of its own multiplies whatever shared memory begins with.
      uint32_t piece = shared_address(dynamic_shared());
      if (is_own) {
        scale = scales_.next();
        if (kIsInner) scale = {scale.x * inner_scales()[block], scale.y * inner_scales()[block]};
        piece = ring.wait_for_piece();
      }
      uint32_t weights[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) load_matrices(weights[i], piece + fp8_offset(lane % 16, 32 * i + lane / 16 * 16));
      float sums[4] = {};
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma_fp8(sums, weights[i], inputs + 2 * kRows * i, i > 0);
      wgmma_commit();
      wgmma_wait();
      pin(sums);
      if (!is_own) continue;
      ring.refill(0);
      ring.advance();
      total = {fmaf(own_row % 2 == 0 ? sums[0] : sums[1], scale.x, total.x),
               fmaf(own_row % 2 == 0 ? sums[2] : sums[3], scale.y, total.y)};
    }
    const int holder = lane / 4 * 4 + own_row / 2;
    return {__shfl_sync(kFullWarp, total.x, holder), __shfl_sync(kFullWarp, total.y, holder)};
  }

  const ExpertBlock& block_;
  const int blocks_;
  const int columns_;
  const int choice_;
  RunScales scales_;
};

__global__ void __launch_bounds__(32 * kMostExpertWarps, 1) fp8_moe_decode(const __grid_constant__ MoeDecodeArgs args) {
  DecodeLayer<Fp8Gemv>(args).run();
}

}  // namespace

Kernel<MoeDecodeArgs> fp8_moe_decode_kernel() { return {fp8_moe_decode, kTma | kFp8Wgmma}; }

}  // namespace lockstep::cuda
