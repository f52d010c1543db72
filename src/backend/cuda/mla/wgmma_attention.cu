// MLA for tiles of 64 rows through wgmma, in the order of summation of plan.h. One warpgroup keeps the queries in its
// registers and scores. Two more weigh 256 value columns each. ring.cuh has the hand-offs.
#include "backend/cuda/mla/softmax.cuh"
#include "backend/cuda/mla/values.cuh"
#include "backend/cuda/runtime/wgmma.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRows = kWgmmaLatentRows;
constexpr int kFragments = kRows / 2;
// A fourth stage gains less than the totals that it would push out of shared memory.
constexpr int kStages = 3;
constexpr int kSharedFragments = 29;
// The queries' shared parts do not fit the registers. They displace this many fragments of totals from shared memory.
template <int kPanels>
constexpr int kQueryFragments = (kPanels - kLatentPanels) * kRows * 128 / (kValueThreads * 16);

struct WgmmaShared {
  uint8_t stages[kStages * kKeyStageBytes];
  float4 totals[kSharedFragments][kValueThreads];
  RingNotes<kRows> notes;
  LatentItem item;
};

// With both operands in shared memory: the registers that wgmma may name are all taken.
__device__ void wgmma_shared(float (&d)[16], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5," LOCKSTEP_NAMES_8
               ",%14,%15}, %16, %17, 1, 1, 1, 0, 0;"
               : LOCKSTEP_SUMS_16(0)
               : "l"(a), "l"(b));
}

// The same with B transposed. The unused operands bring the accumulators to %6.
__device__ void wgmma_shared(float (&d)[128], uint64_t a, uint64_t b) {
  int unused[4] = {};
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" LOCKSTEP_NAMES_128 "}, %0, %1, 1, 1, 1, 0, 1;"
               : "+l"(a), "+l"(b), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2]), "+r"(unused[3]),
                 LOCKSTEP_SUMS_128(0));
}

// Unswizzled 8 x 8 matrices, with the distances to the next along the keys and along the rows.
__device__ uint64_t weights_descriptor(uint32_t stage, int step) {
  const int origin = weights_offset(0, 0);
  return ((stage + weights_offset(0, 2 * step)) & 0x3ffff) >> 4 | uint64_t(weights_offset(0, 1) - origin) >> 4 << 16 |
         uint64_t(weights_offset(1, 0) - origin) >> 4 << 32;
}

// The totals that shared memory has no room for go to local memory.
template <int kPanels>
class ParkedTotals {
 public:
  static constexpr int kNear = kSharedFragments - kQueryFragments<kPanels>;
  using Rest = float4[kFragments - kNear];

  __device__ ParkedTotals(WgmmaShared& shared, Rest& rest) : shared_(shared), rest_(rest) {
    asm volatile("mov.b32 %0, 0;" : "=r"(unknown_zero_));
  }
  __device__ float4& at(int fragment) const {
    if (fragment < kNear) return shared_.totals[kQueryFragments<kPanels> + fragment][threadIdx.x - kScoreThreads];
    return rest_[fragment - kNear + unknown_zero_];
  }

 private:
  WgmmaShared& shared_;
  Rest& rest_;
  int unknown_zero_;
};

__device__ void stage_shared_queries(const QueryRows& rows, uint8_t* panel) {
  const int lane = threadIdx.x % 32;
  uint32_t steps[4][4];
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) load_queries(rows.shared, pair, steps[2 * pair], steps[2 * pair + 1]);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int offset = swizzled_unit(threadIdx.x / 32 * 16 + i % 2 * 8 + lane / 4, i / 2) + lane % 4 * 4;
    *reinterpret_cast<uint32_t*>(panel + offset) = steps[i / 4][i % 4];
  }
  fence_async_proxy();
  sync_threads(kScoreBarrier, kScoreThreads);
}

template <int kPanels>
__device__ void multiply_keys(uint32_t (&queries)[4 * kLatentPanels][4], const WgmmaShared& shared,
                              const uint8_t* stage, float (&scores)[16]) {
  const uint64_t keys = swizzled_tile_descriptor(shared_address(stage));
  const auto keys_of = [keys](int step) { return keys + step / 4 * (kKeyPanelBytes / 16) + step % 4 * 2; };
#pragma unroll
  for (auto& operand : queries) pin(operand);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * kLatentPanels; ++step) wgmma(scores, queries[step], keys_of(step), step);
#pragma unroll
  for (int step = 4 * kLatentPanels; step < 4 * kPanels; ++step) {
    wgmma_shared(scores, swizzled_tile_descriptor(shared_address(shared.totals)) + step % 4 * 2, keys_of(step));
  }
  wgmma_commit();
  wgmma_wait();
  pin(scores);
  // The weights go over the shared keys, which the other warps may still be reading.
  if constexpr (kPanels > kLatentPanels) sync_threads(kScoreBarrier, kScoreThreads);
}

template <int kPanels>
__device__ void score_blocks(const LatentArgs& args, WgmmaShared& shared) {
  const LatentItem& item = shared.item;
  const RowScorer<kRows> scorer(args, item, shared.notes, threadIdx.x);
  const QueryRows query_rows = scorer.query_rows();
  wait_for_previous_kernel(args.stamp);
  uint32_t queries[4 * kLatentPanels][4];
#pragma unroll
  for (int pair = 0; pair < 2 * kLatentPanels; ++pair) {
    load_queries(query_rows.own, pair, queries[2 * pair], queries[2 * pair + 1]);
  }
  if constexpr (kPanels > kLatentPanels) stage_shared_queries(query_rows, reinterpret_cast<uint8_t*>(shared.totals));
  RowWeights rows = RowWeights::empty();
  RingPlace place;
#pragma unroll 1
  for (int key = item.first_key; key < item.end_key; key += kKeyBlock, place.advance(kStages)) {
    uint8_t* stage = shared.stages + place.stage * kKeyStageBytes;
    float scores[4][4] = {};
    barrier_wait(shared_address(&shared.notes.full[place.stage]), place.parity);
    multiply_keys<kPanels>(queries, shared, stage, reinterpret_cast<float(&)[16]>(scores));
    scorer.scale_and_mask(key, scores);
    scorer.weigh(key, scores, rows, stage, place.stage);
    barrier_arrive(shared_address(&shared.notes.scored[place.stage]));
  }
}

__device__ void multiply_values(float (&sums)[kFragments][4], uint32_t stage, uint32_t panels) {
  auto& flat_sums = reinterpret_cast<float(&)[4 * kFragments]>(sums);
  const uint64_t values = swizzled_tile_descriptor(panels, kKeyPanelBytes);
  pin(flat_sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    wgmma_shared(flat_sums, weights_descriptor(stage, step), values + step * (16 * 128 / 16));
  }
  wgmma_commit();
  wgmma_wait();
  pin(flat_sums);
}

template <int kPanels>
__global__ void __launch_bounds__(kLatentThreads, 1) wgmma_mla(const __grid_constant__ LatentArgs args) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<WgmmaShared*>(bytes);
  allow_next_kernel();
  // The item stays in shared memory, because there are no registers to spare.
  if (threadIdx.x == 32) shared.item = args.items[blockIdx.x];
  shared.notes.start();
  if (shared.item.rows == 0) return;
  if (__shfl_sync(kFullWarp, threadIdx.x, 0) < kScoreThreads) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    score_blocks<kPanels>(args, shared);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
    typename ParkedTotals<kPanels>::Rest rest;
    ParkedTotals<kPanels> totals(shared, rest);
    ValueWeigher<kRows, kPanels>(args, shared.item, shared.stages, shared.notes)
        .run(kStages, totals,
             [](auto& sums, uint32_t stage, uint32_t panels) { multiply_values(sums, stage, panels); });
  }
}

}  // namespace

KernelShape<LatentArgs> wgmma_mla_kernel(int shared_size) {
  return {{shared_size > 0 ? wgmma_mla<kLatentPanels + 1> : wgmma_mla<kLatentPanels>, kTma | kWgmma},
          kLatentThreads,
          sizeof(WgmmaShared)};
}

}  // namespace lockstep::cuda
