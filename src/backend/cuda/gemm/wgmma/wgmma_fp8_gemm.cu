// The native FP8 GEMM for more than 4 tokens, in the order of native/fp8_blocks.cuh: a k-slice is one of its blocks.
// Both operands stay in shared memory. The two main loops differ in how they keep the tensor cores busy while the CUDA
// cores scale and add a block's sums.
#include "backend/cuda/gemm/native/fp8_blocks.cuh"
#include "backend/cuda/gemm/wgmma/block.cuh"

namespace lockstep::cuda {
namespace {

using cuda::wgmma_fp8;

// clang-format off
__device__ void wgmma_fp8(float (&d)[96], uint32_t weights, uint32_t inputs, int accumulate) {
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, %98, 0; .reg .b64 a, b;"
               "mov.b64 a, {%96, 0x40000040}; mov.b64 b, {%97, 0x40000040};"
               "wgmma.mma_async.sync.aligned.m64n192k32.f32.e4m3.e4m3 {%0,%1,%2,%3,%4,%5," LOCKSTEP_NAMES_88 ",%94,%95},"
               "a, b, keep, 1, 1;}"
               : LOCKSTEP_SUMS_64(0), LOCKSTEP_SUMS_32(64) : "r"(weights), "r"(inputs), "r"(accumulate));
}
// clang-format on

// A descriptor counts 16 bytes.
constexpr int kRowUnits = kSliceBytes / 16;

class Fp8Loop {
 public:
  static constexpr bool kIsFp8 = true;

  __device__ Fp8Loop(const WgmmaArgs& args, uint8_t* shared, int warp)
      : args_(args),
        ring_(args.plan, shared_address(shared), descriptor_at(shared_address(shared)), args.plan.stage_bytes / 16),
        to_weights_(ConsumerCursor::held(args.plan.input_stage_bytes / 16 + warp / 4 * kGroupRows * kRowUnits)),
        blocks_(args.plan.slices),
        scales_(args.block_scales, 0, blocks_) {}

  __device__ void prepare(int row_tile) { scales_ = {args_.block_scales, row_tile, blocks_}; }

 protected:
  __device__ uint32_t inputs() const { return ring_.place(); }
  __device__ uint32_t weights() const { return ring_.place() + to_weights_; }

  const WgmmaArgs& args_;
  ConsumerCursor ring_;
  uint32_t to_weights_;
  int blocks_;
  BlockScales scales_;
};

// For two or three warpgroups, which take turns at the tensor cores.
template <int kMostGroups, int kTileTokens>
struct TakingTurns : Fp8Loop {
  using Fp8Loop::Fp8Loop;
  static constexpr int kGroups = kMostGroups;
  static constexpr int kTokens = kTileTokens;
  // The registers hold a second set of sums for no more tokens than this.
  static constexpr int kPart = kTokens == 256 ? 128 : kTokens;

  // All else is done while its wgmma runs. The first block of a tile needs no zeros to add to.
  template <bool kIsFirst>
  __device__ __forceinline__ void multiply_block(int block, float (&total)[kTokens / 2]) {
    BlockScale scale;
    bool may_go_on;
#pragma unroll
    for (int token = 0; token < kTokens; token += kPart) {
      const bool is_last = token + kPart == kTokens;
      float sums[kPart / 2];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma_fp8(sums, weights() + 2 * i, inputs() + token * kRowUnits + 2 * i, i > 0);
      wgmma_commit();
      if (token == 0) scale = scales_.at(block);
      const uint32_t stage = is_last ? ring_.advance() : 0;
      if (is_last) may_go_on = ring_.is_full() || block + 1 == blocks_;
      wgmma_wait();
      if (is_last) ring_.release(stage);
      auto& part = *reinterpret_cast<float(*)[kPart / 2]>(total + token / 2);
      pin(sums);
      if constexpr (kIsFirst) {
#pragma unroll
        for (int i = 0; i < kPart / 2; ++i) part[i] = 0;
      }
      add_block(part, sums, scale);
      pin(part);
    }
    ring_.wait_unless(may_go_on);
  }

  __device__ void multiply(float (&total)[kTokens / 2]) {
    scales_.reach(0);
    ring_.wait_unless(false);
    multiply_block<true>(0, total);
    int block = 1;
#pragma unroll 1
    while (block < blocks_) {
      const int end = min((block | BlockScales::kRun - 1) + 1, blocks_);
#pragma unroll 1
      do {
        multiply_block<false>(block, total);
      } while (++block < end);
      if (block < blocks_) scales_.reach(block);
    }
  }
};

// For a lone warpgroup, which starts one stage before it adds the one before.
template <int kTileTokens>
struct Overlapping : Fp8Loop {
  using Fp8Loop::Fp8Loop;
  static constexpr int kGroups = 1;
  static constexpr int kTokens = kTileTokens;
  static constexpr int kBlocks = stage_slices(true, 1, kTokens);

  struct Stage {
    float sums[kBlocks][kTokens / 2];
    uint32_t in_ring;
  };

  __device__ void start(Stage& stage) {
    ring_.wait_unless(is_next_full_);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        wgmma_fp8(stage.sums[b], weights() + b * kGroupRows * kRowUnits + 2 * i,
                  inputs() + b * kTokens * kRowUnits + 2 * i, i > 0);
      }
    }
    wgmma_commit();
    stage.in_ring = ring_.advance();
    is_next_full_ = ring_.is_full();
  }

  // TMA fills a block past the last with zeros, which change no sum.
  template <int kPending>
  __device__ void finish(Stage& stage, int& block, float (&total)[kTokens / 2]) {
    BlockScale scale[kBlocks];
#pragma unroll
    for (BlockScale& one : scale) one = scales_.at(block++);
    wgmma_wait<kPending>();
    ring_.release(stage.in_ring);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      pin(stage.sums[b]);
      add_block(total, stage.sums[b], scale[b]);
    }
    pin(total);
  }

  __device__ void multiply_run(int count, float (&total)[kTokens / 2]) {
    constexpr int kRound = kBlocks == 4 ? 4 : 8;
    Stage stages[2];
    int block = 0;
    // Each round drains, so that no wgmma is running where the loop goes round.
#pragma unroll 1
    while (block + kRound * kBlocks <= count) {
      start(stages[0]);
#pragma unroll
      for (int i = 1; i < kRound; ++i) {
        start(stages[i % 2]);
        finish<1>(stages[1 - i % 2], block, total);
      }
      finish<0>(stages[1], block, total);
    }
#pragma unroll 1
    while (block < count) {
      start(stages[0]);
      finish<0>(stages[0], block, total);
    }
  }

  __device__ void multiply(float (&total)[kTokens / 2]) {
#pragma unroll
    for (float& sum : total) sum = 0;
#pragma unroll 1
    for (int first = 0; first < blocks_; first += BlockScales::kRun) {
      scales_.reach(first);
      multiply_run(min(blocks_ - first, BlockScales::kRun), total);
    }
  }

  bool is_next_full_ = false;
};

template <int kTokens>
auto* small_kernel(int groups) {
  return groups == 1 ? wgmma_gemm<Overlapping<kTokens>> : wgmma_gemm<TakingTurns<3, kTokens>>;
}

}  // namespace

Kernel<WgmmaArgs> fp8_gemm_kernel(const WgmmaTile& tile) {
  constexpr FeatureSet kNeeds = kTma | kClusters | kFp8Wgmma;
  switch (tile.tokens) {
    case 16:
      return {small_kernel<16>(tile.groups), kNeeds};
    case 32:
      return {small_kernel<32>(tile.groups), kNeeds};
    case 64:
      return {small_kernel<64>(tile.groups), kNeeds};
    case 128:
      return {small_kernel<128>(tile.groups), kNeeds};
    case 192:
      return {wgmma_gemm<TakingTurns<2, 192>>, kNeeds};
    default:
      return {wgmma_gemm<TakingTurns<2, 256>>, kNeeds};
  }
}

}  // namespace lockstep::cuda
