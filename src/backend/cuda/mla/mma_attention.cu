// MLA for tiles of 16 rows through mma.sync, in the order of summation of plan.h. A score is 32 or 36 dependent MMAs,
// so to overlap them each stage of the ring has a scoring warp of its own, and the online softmax's state passes from
// each to the next through `rows`. Eight more warps weigh 64 value columns each. ring.cuh has the hand-offs.
#include <algorithm>

#include "backend/cuda/mla/softmax.cuh"
#include "backend/cuda/mla/values.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRows = kMmaLatentRows;

// In shared memory, the ring's stages follow this.
struct alignas(1024) MmaShared {
  uint4 queries[4 * (kLatentPanels + 1)][32];
  RowWeights rows[kMostKeyStages][32];
  RingNotes<kRows> notes;
};

struct RegisterTotals {
  __device__ float4& at(int fragment) { return fragments[fragment]; }
  float4 fragments[kRows / 2];
};

// Each warp takes a quarter of the latent's columns, and the first two half of the shared ones each.
template <int kPanels>
__device__ void stage_queries(const LatentArgs& args, const RowScorer<kRows>& scorer, MmaShared& shared, int warp) {
  constexpr int kSteps = kLatentSize / 16 / (kScoreThreads / 32);
  const QueryRows rows = scorer.query_rows();
  const bool has_shared = kPanels > kLatentPanels && warp < 2;
  wait_for_previous_kernel(args.stamp);
  uint32_t steps[kSteps + 2][4];
#pragma unroll
  for (int i = 0; i < kSteps; i += 2) load_queries(rows.own, (warp * kSteps + i) / 2, steps[i], steps[i + 1]);
  if (has_shared) load_queries(rows.shared, warp, steps[kSteps], steps[kSteps + 1]);
#pragma unroll
  for (int i = 0; i < kSteps + 2; ++i) {
    if (i == kSteps && !has_shared) break;
    const int step = i < kSteps ? warp * kSteps + i : kLatentSize / 16 + 2 * warp + i - kSteps;
    shared.queries[step][threadIdx.x % 32] = {steps[i][0], steps[i][1], steps[i][2], steps[i][3]};
  }
  sync_threads(kScoreBarrier, kScoreThreads);
}

template <int kPanels>
__device__ void multiply_keys(const MmaShared& shared, uint32_t stage, int lane, float (&scores)[4][4]) {
#pragma unroll
  for (int step = 0; step < 4 * kPanels; ++step) {
    const uint4 words = shared.queries[step][lane];
    const uint32_t query[4] = {words.x, words.y, words.z, words.w};
    const uint32_t address =
        stage + swizzled_unit(lane / 16 * 8 + lane % 8, step % 4 * 2 + lane / 8 % 2) + step / 4 * kKeyPanelBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t keys[4];
      load_matrices(keys, address + half * 16 * 128);
      mma_bf16(scores[2 * half], query, keys[0], keys[1]);
      mma_bf16(scores[2 * half + 1], query, keys[2], keys[3]);
    }
  }
}

template <int kPanels>
__device__ void score_blocks(const LatentArgs& args, const LatentItem& item, MmaShared& shared, uint8_t* stages,
                             int warp) {
  const int lane = threadIdx.x % 32;
  const RowScorer<kRows> scorer(args, item, shared.notes, lane);
  stage_queries<kPanels>(args, scorer, shared, warp);
  if (warp >= args.stages) return;
  uint8_t* stage = stages + warp * kKeyStageBytes;
  const int previous = (warp == 0 ? args.stages : warp) - 1;
  uint32_t parity = 0;
#pragma unroll 1
  for (int key = item.first_key + warp * kKeyBlock; key < item.end_key; key += args.stages * kKeyBlock, parity ^= 1) {
    barrier_wait(shared_address(&shared.notes.full[warp]), parity);
    float scores[4][4] = {};
    multiply_keys<kPanels>(shared, shared_address(stage), lane, scores);
    scorer.scale_and_mask(key, scores);
    RowWeights rows = RowWeights::empty();
    if (key > item.first_key) {
      barrier_wait(shared_address(&shared.notes.scored[previous]), warp == 0 ? parity ^ 1 : parity);
      rows = shared.rows[previous][lane];
    }
    scorer.weigh(key, scores, rows, stage, warp);
    shared.rows[warp][lane] = rows;
    barrier_arrive(shared_address(&shared.notes.scored[warp]));
  }
}

__device__ void multiply_values(float (&sums)[kRows / 2][4], uint32_t stage, uint32_t panel) {
  const int lane = threadIdx.x % 32;
  uint32_t weights[2][4];
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    load_matrices(weights[step], stage + weights_offset(lane / 8 % 2, 2 * step + lane / 16) + lane % 8 * 16);
  }
#pragma unroll
  for (int f = 0; f < kRows / 2; ++f) {
    uint32_t values[4];
    load_matrices_transposed(values, panel + swizzled_unit(lane, f));
    mma_bf16(sums[f], weights[0], values[0], values[1]);
    mma_bf16(sums[f], weights[1], values[2], values[3]);
  }
}

template <int kPanels>
__global__ void __launch_bounds__(kLatentThreads, 1) mma_mla(const __grid_constant__ LatentArgs args) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<MmaShared*>(bytes);
  uint8_t* stages = bytes + sizeof(MmaShared);
  allow_next_kernel();
  const LatentItem item = args.items[blockIdx.x];
  if (item.rows == 0) return;
  shared.notes.start();
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (warp < kScoreThreads / 32) return score_blocks<kPanels>(args, item, shared, stages, warp);
  RegisterTotals totals;
  ValueWeigher<kRows, kPanels>(args, item, stages, shared.notes)
      .run(args.stages, totals,
           [](auto& sums, uint32_t stage, uint32_t panel) { multiply_values(sums, stage, panel); });
}

static_assert(sizeof(MmaShared) + 2 * kKeyStageBytes <= kLeastSharedBytes);

}  // namespace

int mma_mla_stages(int shared_limit) {
  return std::min(kMostKeyStages, (shared_limit - static_cast<int>(sizeof(MmaShared))) / kKeyStageBytes);
}

KernelShape<LatentArgs> mma_mla_kernel(int shared_size, int stages) {
  return {shared_size > 0 ? mma_mla<kLatentPanels + 1> : mma_mla<kLatentPanels>, kLatentThreads,
          static_cast<int>(sizeof(MmaShared)) + stages * kKeyStageBytes};
}

}  // namespace lockstep::cuda
