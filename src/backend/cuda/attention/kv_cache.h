// Where attention's keys and values lie: in pages or, for a layer with a window, in a ring in the sequence's slot.
#pragma once

#include <cstdint>

#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

// A block of kPageTokens is a key tile and a value tile for each head. A tile lies as it will in shared memory;
// in 8 bits its codes keep that order and a scale for each token follows.
LOCKSTEP_HOST_DEVICE constexpr int kv_tile_bytes(int head_size, KvType type) {
  return type == KvType::k16Bit ? kPageTokens * head_size * 2 : kPageTokens * (head_size + 4);
}

inline int64_t block_bytes(const AttentionShape& shape, KvType type) {
  return int64_t{2} * shape.kv_heads * kv_tile_bytes(shape.head_size, type);
}

// Position p lies at p modulo the ring's tokens. The ring takes a run of a block's length without losing a key that the
// run's first token sees. Its oldest and newest block may share a place, because each masks the other's rows.
LOCKSTEP_HOST_DEVICE constexpr int ring_blocks(int window) { return ceil_div(window + kPageTokens - 1, kPageTokens); }

// A layer's part of a page, and of a slot.
inline int64_t paged_bytes(const AttentionShape& shape, KvType type) {
  return shape.window > 0 ? 0 : block_bytes(shape, type);
}

inline int64_t ring_bytes(const AttentionShape& shape, KvType type) {
  return shape.window > 0 ? ring_blocks(shape.window) * block_bytes(shape, type) : 0;
}

// How a kernel finds one sequence's blocks. A run too long for its ring has its new blocks staged in the workspace.
struct KeyHome {
  int32_t entry = 0;  // the slot, or where the sequence begins in the step's list of pages
  int32_t first_staged_block = INT32_MAX;
  int32_t staging_place = 0;  // of that block
};

// A staged run is longer than a block, and only its last block is not full.
inline int most_staged_blocks(int step_rows) { return 2 * (step_rows / kPageTokens); }

}  // namespace lockstep::cuda
