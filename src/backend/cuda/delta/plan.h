// How a step's delta-rule work is cut into blocks. No choice made here changes a bit.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

// The delta rule works on chunks of a grid fixed by position. A slot holds the state at the last boundary that
// cannot be taken back, and a ring of the inputs since.
inline constexpr int kDeltaChunk = 16;
inline constexpr int kDeltaHeadSize = 128;
inline constexpr int kDeltaRingRows = kConvTaps - 1 + kDeltaChunk - 1 + kMaxTentative;

struct alignas(16) DeltaRun {
  int32_t first_row = 0;
  int32_t position = 0;
  int32_t end = 0;
  int32_t slot = 0;
  int32_t old_boundary = 0;
  int32_t new_boundary = 0;
  int32_t first_record = -1;  // a prefill run's chunks are prepared side by side, into records
};

struct DeltaRecord {
  int32_t run = 0;
  int32_t position = 0;
};

struct DeltaWork {
  std::vector<DeltaRun> runs;
  std::vector<DeltaRecord> records;
};

// The most records that a step of so many tokens gets.
constexpr int max_delta_records(int tokens) { return tokens / kDeltaChunk * 5 / 4 + 4; }

DeltaWork plan_delta(const Step& step);

// A layer's part of a slot is the FP32 state and the ring of BF16 inputs for each value head.
inline constexpr int kDeltaStateBytes = kDeltaHeadSize * kDeltaHeadSize * 4;
// A row of the ring is q, k, v and, with a decay for each channel, a. The head's own a and b follow, padded to 16
// bytes.
constexpr int delta_ring_width(bool per_channel) { return (per_channel ? 4 : 3) * kDeltaHeadSize + 8; }
constexpr int delta_head_bytes(bool per_channel) {
  return kDeltaStateBytes + kDeltaRingRows * delta_ring_width(per_channel) * 2;
}

inline int64_t layer_bytes(const DeltaShape& shape) {
  return int64_t{shape.value_heads} * delta_head_bytes(shape.has_channel_decay());
}

// Fails on a shape that no kernel runs.
void check_shape(const DeltaShape& shape);

}  // namespace lockstep::cuda
