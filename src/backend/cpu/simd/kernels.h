#pragma once

// The inner loops, compiled from one source for each instruction set. All sets give the same bits.

#include <array>
#include <cstdint>

#include "backend/cpu/attention/head_layout.h"
#include "backend/cpu/gemm/layout.h"
#include "backend/devices.h"
#include "backend/shapes.h"

namespace lockstep::cpu {

// The input of a GEMM: floats, and for quantised weights the same rows as [block][token].
struct Operand {
  const float* floats = nullptr;
  int64_t float_stride = 0;
  const ActivationBlock* blocks = nullptr;
  int64_t block_stride = 0;
  int64_t tokens = 0;

  Operand slice(int64_t first, int64_t count) const {
    return {floats + first * float_stride, float_stride, blocks == nullptr ? nullptr : blocks + first, block_stride,
            count};
  }
};

// A float panel is a run of split-K parts: [column][32 rows], after 32 FP32 scales when it has them.
struct PanelFormat {
  DType type = DType::kF32;
  int64_t cols = 0;
  int64_t part_cols = 0;
  bool has_part_scales = false;
  std::array<uint8_t, 16> table{};
};

// out = sums * scales + bias for the first `rows` of a panel, plus `out` itself if `accumulate`.
struct PanelOutput {
  const float* scales;
  const float* bias;
  float* out;
  int64_t stride;
  int64_t rows;
  bool accumulate;
};

// How a head is rounded to integers. All but the last fill 16 bits as far as attention's sums allow.
enum class HeadCoding : uint8_t { kQuery, kKey, kValue, kKeyAndValue, kByte };

// The keys that a row sees, counted from the start of the first page: at least one.
struct KeyRange {
  int64_t first;
  int64_t end;
};

// Query rows of one key/value head against one KV split.
struct SplitWork {
  HeadLayout layout;
  std::array<const uint8_t*, kSplitPages> pages;
  const uint8_t* following;  // what to prefetch at the end
  const int16_t* queries;    // [rows, kCodeStride]
  const float* query_scales;
  const KeyRange* visible;  // for each row; the ends never decrease
  int64_t rows;
  float* partials;           // [rows, layout.partial_floats()]
  const float* score_terms;  // null, or [rows, kSplitKeys] that are added to the scores
};

// One token's indexer queries against the pools of a page.
struct PoolScoring {
  const float* queries;  // [heads, size]
  const float* head_weights;
  int64_t heads;
  int64_t size;
  int64_t lanes;  // pools, rounded up to whole vectors
};

// One token's step of the delta rule on 32 value columns.
struct DeltaStep {
  const float* query;
  const float* key;
  const float* value;
  float query_dot_key;
  const float* decay;  // one, or one for each key channel
  float beta;
};

struct Kernels {
  const char* name;

  float (*dot)(const float* left, const float* right, int64_t count);
  // out = in * factor * weights
  void (*scale)(const float* in, float factor, const float* weights, float* out, int64_t count);
  void (*gate)(const Gating& gating, const float* gates, const float* values, float* out, int64_t count);
  // out = values * sigmoid(gates)
  void (*gate_by_sigmoid)(const float* gates, const float* values, float* out, int64_t count);
  // values = cap * tanh(values / cap)
  void (*soft_cap)(float cap, float* values, int64_t count);
  void (*quantize_row)(const float* in, int64_t count, ActivationBlock* out, int64_t block_stride);

  // Writes [tokens][32] sums, which lack the matrix's row scales.
  void (*multiply)(const PanelFormat& format, const uint8_t* panel, const Operand& in, float* sums);
  void (*finish_panel)(const float* sums, int64_t tokens, const PanelOutput& output);

  // Returns the codes' scale. `size` is a whole number of panels.
  float (*encode_head)(const float* values, int64_t size, HeadCoding coding, int16_t* out);
  void (*attend_split)(const SplitWork& work);
  // Only the scores, as [rows, kSplitKeys]. It reads no values.
  void (*score_split)(const SplitWork& work, float* scores);
  void (*merge_partial)(const float* partial, int64_t size, float* merged);
  // `keys` is [size][lanes]. A score is the sum over heads of weight * relu(query . key).
  void (*score_pools)(const PoolScoring& work, const float* keys, float* scores);

  // out = silu(sum over taps), with `taps` as [tap][channel] and `inputs` oldest first.
  void (*convolve)(const std::array<const float*, kConvTaps>& inputs, const float* taps, float* out, int64_t count);
  // `state` is [size][32].
  void (*advance_delta)(const DeltaStep& step, int64_t size, float* state, float* out);
  void (*advance_channel_delta)(const DeltaStep& step, int64_t size, float* state, float* out);
  // The factors by which the channels of one head decay, as DeltaShape defines them.
  void (*channel_decays)(float rate, float floor, const float* gates, const float* biases, float* out, int64_t count);

  // Reads every byte, for measuring bandwidth.
  uint32_t (*read_all)(const uint8_t* data, int64_t bytes);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;

}  // namespace lockstep::cpu
