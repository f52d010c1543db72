// The value warps of MLA, apart from their MMA: keep the ring full, merge KV splits and write the results.
#pragma once

#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/mla/ring.cuh"

namespace lockstep::cuda {

// Adding +0 turns -0 into +0. Otherwise a zero's sign would depend on how many masked keys its tile had.
__device__ inline uint32_t finish_latents(float low, float high, float inverse_weight) {
  return pack_bf16(fmaf(low, inverse_weight, 0), fmaf(high, inverse_weight, 0));
}

// A thread's share of a tile: two rows, and two columns of each of kFragments fragments. Four fragments make eight
// consecutive columns of the result.
template <int kRows, int kPanels>
class ValueWeigher {
 public:
  static constexpr int kFragments = kRows / 2;
  using Sums = float[kFragments][4];

  __device__ ValueWeigher(const LatentArgs& args, const LatentItem& item, uint8_t* stages, RingNotes<kRows>& notes)
      : args_(args),
        item_(item),
        stages_(stages),
        notes_(notes),
        fetcher_(args, item, stages, notes.full, __shfl_sync(kFullWarp, thread() / 32, 0)) {}

  // `multiply(sums, stage, panel)` adds the stage's weights times its value columns from `panel` on.
  // `totals.at(fragment)` is the float4 that holds the merge of the earlier KV splits.
  template <class Totals, class Multiply>
  __device__ void run(int stages, Totals& totals, Multiply multiply) {
    fetcher_.start(stages);
    Sums sums;
    RingPlace place;
#pragma unroll 1
    for (int key = item_.first_key;;) {
      const bool is_first = key == item_.first_key;
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll 1
      for (const int end = min(mla_split_end(key), item_.end_key); key < end; key += kKeyBlock) {
        add_block(place, sums, multiply);
        place.advance(stages);
      }
      if (item_.parts > 1) return write_partials(sums);
      const bool is_last = key >= item_.end_key;
      keep(sums, totals, is_first, is_last);
      if (is_last) return write_results(totals);
    }
  }

 private:
  __device__ static int thread() { return threadIdx.x - kScoreThreads; }
  __device__ static int row_thread() { return thread() % (2 * kRows); }
  __device__ static int first_column() { return thread() / (2 * kRows) * 8 * kFragments; }
  __device__ static int row(int half) { return row_thread() / 32 * 16 + thread() % 32 / 4 + 8 * half; }

  template <class Multiply>
  __device__ void add_block(RingPlace place, Sums& sums, Multiply multiply) {
    const uint32_t stage = shared_address(stages_) + place.stage * kKeyStageBytes;
    barrier_wait(shared_address(&notes_.scored[place.stage]), place.parity);
    const float2 rescales = notes_.rescales[place.stage][row_thread() / 4];
    if (__any_sync(kFullWarp, rescales.x != 1.0F || rescales.y != 1.0F)) {
#pragma unroll
      for (int i = 0; i < 4 * kFragments; ++i) sums[i / 4][i % 4] *= i % 4 < 2 ? rescales.x : rescales.y;
    }
    multiply(sums, stage, stage + first_column() / 64 * kKeyPanelBytes);
    sync_threads(kValueBarrier, kValueThreads);
    fetcher_.fetch(place.stage);
  }

  __device__ static float4 merged(float4 total, const float (&four)[4], float4 factors) {
    return {merge_split(total.x, factors.x, four[0], factors.y), merge_split(total.y, factors.x, four[1], factors.y),
            merge_split(total.z, factors.z, four[2], factors.w), merge_split(total.w, factors.z, four[3], factors.w)};
  }

  template <class Totals>
  __device__ void keep(const Sums& sums, Totals& totals, bool is_first, bool is_last) const {
    if (is_first) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) totals.at(f) = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
      return;
    }
    const float4 factors = notes_.merges[is_last][row_thread() / 4];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) totals.at(f) = merged(totals.at(f), sums[f], factors);
  }

  template <class Totals>
  __device__ void write_results(Totals& totals) const {
    const float2 inverse = notes_.inverse_weights[row_thread() / 4];
    const auto result = [&](int half) {
      const TileRow at(args_, item_, row(half));
      return reinterpret_cast<uint4*>(args_.out[at.step_row] + at.head * kLatentSize + first_column()) + thread() % 4;
    };
    uint4* const upper = result(0);
    uint4* const lower = result(1);
#pragma unroll
    for (int f = 0; f < kFragments; f += 4) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float4 four = totals.at(f + j);
        pairs[0][j] = finish_latents(four.x, four.y, inverse.x);
        pairs[1][j] = finish_latents(four.z, four.w, inverse.y);
      }
      if (row(0) < item_.rows) upper[f] = {pairs[0][0], pairs[0][1], pairs[0][2], pairs[0][3]};
      if (row(1) < item_.rows) lower[f] = {pairs[1][0], pairs[1][1], pairs[1][2], pairs[1][3]};
    }
  }

  // A partial row keeps the cache's permuted columns, so that four lanes store one whole 32-byte sector.
  __device__ void write_partials(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row(half) >= item_.rows) continue;
      float* partial = args_.partials + (item_.first_partial_row + row(half)) * kPartialLatentFloats;
      float2* to = reinterpret_cast<float2*>(partial + first_column()) + thread() % 4;
#pragma unroll
      for (int f = 0; f < kFragments; ++f) to[4 * f] = {sums[f][2 * half], sums[f][2 * half + 1]};
    }
  }

  const LatentArgs& args_;
  const LatentItem& item_;
  uint8_t* const stages_;
  RingNotes<kRows>& notes_;
  KeyFetcher<kPanels> fetcher_;
};

}  // namespace lockstep::cuda
