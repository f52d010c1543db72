// The scoring warps of MLA, apart from their MMA: load the queries, mask, and run the online softmax.
#pragma once

#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/mla/ring.cuh"

namespace lockstep::cuda {

// A weight may reach 2^8 before its row's sums are rescaled, so they seldom are.
inline constexpr float kScoreHeadroom = 8;

// The running softmax of a thread's two rows. Scores are in units of log 2.
struct alignas(16) RowWeights {
  float reference[2];  // the score whose weight is 1 in this KV split
  float sum[2];        // over this thread's keys
  float total_reference[2];
  float total[2];

  __device__ static RowWeights empty() { return {{kNoScore, kNoScore}, {}, {kNoScore, kNoScore}, {}}; }
};

// Where a thread's first values of its two rows of queries lie.
struct QueryRows {
  const Bf16* own[2];
  const Bf16* shared[2];
};

// The A operands of k16 steps 2 * pair and 2 * pair + 1.
__device__ inline void load_queries(const Bf16* const (&rows)[2], int pair, uint32_t (&even)[4], uint32_t (&odd)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 words = *reinterpret_cast<const uint4*>(rows[half] + 32 * pair);
    even[half] = words.x;
    even[2 + half] = words.y;
    odd[half] = words.z;
    odd[2 + half] = words.w;
  }
}

// One of the threads that cover a tile's rows: two rows, and two of every eight keys.
template <int kRows>
class RowScorer {
 public:
  __device__ RowScorer(const LatentArgs& args, const LatentItem& item, RingNotes<kRows>& notes, int thread)
      : args_(args),
        item_(item),
        notes_(notes),
        thread_(thread),
        visible_{TileRow(args, item, row(0)).visible, TileRow(args, item, row(1)).visible} {}

  __device__ QueryRows query_rows() const {
    const LatentShape& shape = args_.shape;
    QueryRows rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const TileRow at(args_, item_, row(half));
      const int column = thread_ % 4 * 8;
      rows.own[half] = args_.absorbed[at.step_row] + at.head * kLatentSize + column;
      rows.shared[half] =
          args_.queries[at.step_row] + at.head * (shape.key_size + kSharedKeySize) + shape.key_size + column;
    }
    return rows;
  }

  __device__ void scale_and_mask(int key, float (&scores)[4][4]) const {
    const float scale = args_.shape.score_scale * kLog2E;
#pragma unroll
    for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] *= scale;
    if (key + kKeyBlock <= item_.visible) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (key + i / 4 * 8 + thread_ % 4 * 2 + i % 2 >= visible_[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
    }
  }

  // Writes the block's softmax weights into `stage`, and the factors that the value warps need into the notes.
  __device__ void weigh(int key, const float (&scores)[4][4], RowWeights& rows, uint8_t* stage, int place) const {
    uint8_t* weights = stage + thread_ % 32 * 4;
    float rescales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = fmaxf(scores[0][2 * half], scores[0][2 * half + 1]);
#pragma unroll
      for (int j = 1; j < 4; ++j) largest = fmaxf(largest, fmaxf(scores[j][2 * half], scores[j][2 * half + 1]));
      largest = warp_max<2>(largest);
      const float before = rows.reference[half];
      const float reference = rows.reference[half] = largest > before + kScoreHeadroom ? largest : before;
      rescales[half] = before == kNoScore ? 1.0F : fast_exp2(before - reference);
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = {fast_exp2(scores[j][2 * half] - reference),
                             fast_exp2(scores[j][2 * half + 1] - reference)};
        sum += pair.x + pair.y;
        *reinterpret_cast<uint32_t*>(weights + weights_offset(thread_ / 32 * 2 + half, j)) = pack_bf16(pair.x, pair.y);
      }
      rows.sum[half] = fmaf(rows.sum[half], rescales[half], sum);
    }
    if (thread_ % 4 == 0) notes_.rescales[place][thread_ / 4] = {rescales[0], rescales[1]};
    const bool is_last = key + kKeyBlock >= item_.end_key;
    if (is_last || key + kKeyBlock == mla_split_end(key)) end_split(rows, is_last);
    fence_async_proxy();
  }

 private:
  __device__ int row(int half) const { return thread_ / 32 * 16 + thread_ % 32 / 4 + 8 * half; }

  __device__ void end_split(RowWeights& rows, bool is_last) const {
    const SplitMerge merges[2] = {{rows.total_reference[0], rows.reference[0]},
                                  {rows.total_reference[1], rows.reference[1]}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows.total[half] = merges[half](rows.total[half], warp_sum<1, 2>(rows.sum[half]));
      rows.reference[half] = kNoScore;
      rows.sum[half] = 0;
    }
    if (thread_ % 4 != 0) return;
    notes_.merges[is_last][thread_ / 4] = {merges[0].total_factor, merges[0].split_factor, merges[1].total_factor,
                                           merges[1].split_factor};
    if (!is_last) return;
    notes_.inverse_weights[thread_ / 4] = {fast_reciprocal(rows.total[0]), fast_reciprocal(rows.total[1])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (item_.parts == 1 || row(half) >= item_.rows) continue;
      float* partial = args_.partials + (item_.first_partial_row + row(half)) * kPartialLatentFloats;
      *reinterpret_cast<float2*>(partial + kLatentSize) = {rows.total_reference[half], rows.total[half]};
    }
  }

  const LatentArgs& args_;
  const LatentItem& item_;
  RingNotes<kRows>& notes_;
  const int thread_;
  const int visible_[2];
};

}  // namespace lockstep::cuda
