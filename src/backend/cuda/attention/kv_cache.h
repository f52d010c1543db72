// Where attention's keys and values lie: in pages or, for a layer with a window, in a ring in the sequence's slot.
#pragma once

#include <cstdint>

#include "backend/shapes.h"
#include "backend/step.h"

namespace lockstep::cuda {

// A KV block holds kPageTokens tokens, as a K tile and a V tile for each head. A tile lies in memory exactly as it will
// in shared memory, so a plain bulk copy loads it:
//   tile = [panel of 64 columns][token][8 units of 16 bytes], with unit u of token t at place u ^ (t % 8)
// That is the 128-byte swizzle, which ldmatrix and wgmma read without bank conflicts. An 8-bit tile has the same order
// at half the size, followed by an FP32 scale for each token.
LOCKSTEP_HOST_DEVICE constexpr int kv_tile_bytes(int head_size, KvType type) {
  return type == KvType::k16Bit ? kPageTokens * head_size * 2 : kPageTokens * (head_size + 4);
}

inline int64_t block_bytes(const AttentionShape& shape, KvType type) {
  return int64_t{2} * shape.kv_heads * kv_tile_bytes(shape.head_size, type);
}

// Position p lies at p modulo the ring's capacity. The ring has room for the window plus a run of 64 new tokens. Its
// oldest and newest KV block may then share a place: each sees the other's rows only where they are masked.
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

// Only a run of more than 64 tokens is staged, and only its last staged block can be partly full.
inline int most_staged_blocks(int step_rows) { return 2 * (step_rows / kPageTokens); }

}  // namespace lockstep::cuda
