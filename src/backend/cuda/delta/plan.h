// How a step's delta-rule work is cut into blocks. No choice made here changes a bit.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/runtime/features.h"
#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

// Chunks begin at multiples of kDeltaChunk. A slot holds the state at the last chunk boundary that no draft can take
// back, and a ring of the tokens since, with the rows before them that the convolution needs. The ring has k after its
// convolution, so of the raw q and k only the recent rows are kept: those that a token after any draft can need.
inline constexpr int kDeltaChunk = 16;
inline constexpr int kDeltaHeadSize = 128;
inline constexpr int kDeltaRingRows = kConvTaps - 1 + kDeltaChunk - 1 + kMaxTentative;
inline constexpr int kDeltaRecentRows = kConvTaps - 1 + kMaxTentative;

// A longer run is scanned.
inline constexpr int kMostDecodedRows = 2 * kDeltaChunk;

struct alignas(16) DeltaRun {
  int32_t first_row = 0;
  int32_t position = 0;
  int32_t end = 0;
  int32_t slot = 0;
  int32_t old_boundary = 0;
  int32_t new_boundary = 0;
  int32_t first_record = -1;  // into DeltaWork::records; -1 for a run that the decode kernel takes
};

// One chunk of a scanned run. The copy of the run saves its block a dependent load.
struct DeltaRecord {
  DeltaRun run;
  int32_t position = 0;
};

struct DeltaWork {
  std::vector<DeltaRun> runs;  // those with records come first
  std::vector<DeltaRecord> records;
};

// The most records that a step of so many tokens gets.
constexpr int max_delta_records(int tokens) { return tokens / kDeltaChunk * 3 / 2 + 4; }

DeltaWork plan_delta(const Step& step);

// A layer's part of a slot is a SlotHead for each value head.
inline constexpr int kDeltaStateBytes = kDeltaHeadSize * kDeltaHeadSize * 4;
inline constexpr int kDeltaRowBytes = kDeltaHeadSize * 2;
// A row of the ring is [k | v | a, for KDA].
constexpr int delta_ring_parts(bool per_channel) { return per_channel ? 3 : 2; }
constexpr int delta_head_bytes(bool per_channel) {
  constexpr int kScalarBytes = 128;
  return kDeltaStateBytes + kScalarBytes +
         (kDeltaRingRows * delta_ring_parts(per_channel) + 2 * kDeltaRecentRows) * kDeltaRowBytes;
}

// What a value head's decode step moves in its slot, averaged over the positions of a chunk. It reads half of the
// state, and at the chunk's end reads the other half and writes both. It reads the chunk's rows so far and writes one,
// and reads the earlier q, k and v for the convolution.
constexpr int delta_decode_bytes(bool per_channel) {
  const int rows = (kDeltaChunk + 1) * delta_ring_parts(per_channel) / 2 + 3 * (kConvTaps - 1) + 2;
  return kDeltaStateBytes / 2 + 3 * kDeltaStateBytes / 2 / kDeltaChunk + rows * kDeltaRowBytes;
}

inline int64_t layer_bytes(const DeltaShape& shape) {
  return int64_t{shape.value_heads} * delta_head_bytes(shape.has_channel_decay());
}

// A record is a prepared chunk in the workspace: RecordRows for each key head, and ChunkTerms for each value head.
constexpr int delta_rows_bytes(bool per_channel) { return (per_channel ? 3 : 2) * kDeltaChunk * kDeltaRowBytes; }
constexpr int delta_terms_bytes(bool per_channel) { return per_channel ? 1536 : 1152; }

inline int64_t record_bytes(const DeltaShape& shape) {
  return int64_t{shape.key_heads} * delta_rows_bytes(shape.has_channel_decay()) +
         int64_t{shape.value_heads} * delta_terms_bytes(shape.has_channel_decay());
}

inline int64_t workspace_bytes(const DeltaShape& shape, int step_rows) {
  return record_bytes(shape) * max_delta_records(step_rows);
}

// A block of the records kernel takes a key head, and up to so many of its value heads.
inline constexpr int kDeltaRecordHeads = 4;
// The blocks that share out one head's value columns in a scan: a cluster, or one block where there are no clusters.
inline constexpr int kDeltaClusterBlocks = 2;
inline int delta_scan_blocks(const GpuFeatures& features) { return features.has(kClusters) ? kDeltaClusterBlocks : 1; }

// A scan's shared memory is its barriers, a ring of stages that each hold a chunk's inputs, and a ring of outputs.
inline constexpr int kMostDeltaStages = 7;
constexpr int delta_output_buffers(int stages) { return 2 * stages + 2; }
constexpr int delta_scan_bytes(bool per_channel, int stages, int blocks) {
  const int stage_kib = blocks == 1 ? (per_channel ? 19 : 15) : (per_channel ? 17 : 12);
  return 1024 * (1 + stages * stage_kib) + 4608 / blocks * delta_output_buffers(stages);
}
int plan_delta_stages(const DeltaShape& shape, int runs, const GpuFeatures& features);

// What the decode kernel follows in its step.
enum class DecodeStart : uint8_t {
  kAfterGemm,
  kAllEarly,    // all blocks fit on the SMs beside a fused GEMV
  kBesideScan,  // the scan has waited for the inputs, and the two share nothing
};

struct DeltaDecodePlan {
  DecodeStart start = DecodeStart::kAfterGemm;
  bool is_wide = false;  // a block has twice the state warps: it ends sooner, but fewer fit an SM
};

DeltaDecodePlan plan_delta_decode(const DeltaShape& shape, int runs, bool follows_scan, const GpuFeatures& features);

// Fails on a shape that no kernel runs.
void check_shape(const DeltaShape& shape);

}  // namespace lockstep::cuda
