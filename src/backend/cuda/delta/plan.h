// How a step's delta-rule work is cut into blocks. No choice made here changes a bit.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

// Chunks begin at multiples of kDeltaChunk. A slot holds the state at the last chunk boundary that no draft can take
// back, and a ring of the inputs since, with the rows before them that the convolution needs.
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
  int32_t first_record = -1;  // into DeltaWork::records; -1 for a run that the decode kernel takes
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
// A row of the ring is [q | k | v | a, for KDA | the head's scalar a and b, padded to 16 bytes].
constexpr int delta_ring_width(bool per_channel) { return (per_channel ? 4 : 3) * kDeltaHeadSize + 8; }
constexpr int delta_head_bytes(bool per_channel) {
  return kDeltaStateBytes + kDeltaRingRows * delta_ring_width(per_channel) * 2;
}

inline int64_t layer_bytes(const DeltaShape& shape) {
  return int64_t{shape.value_heads} * delta_head_bytes(shape.has_channel_decay());
}

// The size of a PreparedChunk. The workspace holds one for each record and value head.
constexpr int delta_record_bytes(bool per_channel) { return per_channel ? 18944 : 14208; }

inline int64_t workspace_bytes(const DeltaShape& shape, int step_rows) {
  return int64_t{shape.value_heads} * delta_record_bytes(shape.has_channel_decay()) * max_delta_records(step_rows);
}

// Fails on a shape that no kernel runs.
void check_shape(const DeltaShape& shape);

}  // namespace lockstep::cuda
