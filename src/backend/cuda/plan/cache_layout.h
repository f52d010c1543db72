// Sizes inside a page and a slot. Each is one run of bytes for all layers, so that a copy is a single transfer.
#pragma once

#include <cstdint>

#include "backend/cuda/plan/mixer_plan.h"

namespace lockstep::cuda {

// A layer's part of a page is a key tile and a value tile for each head. A tile lies as it will in shared memory;
// in 8 bits its codes keep that order and a scale for each token follows.
LOCKSTEP_HOST_DEVICE constexpr int kv_tile_bytes(int head_size, KvType type) {
  return type == KvType::k16Bit ? kPageTokens * head_size * 2 : kPageTokens * (head_size + 4);
}

// A layer's part of a slot is the FP32 state and the ring of BF16 inputs for each value head.
inline constexpr int kDeltaStateBytes = kDeltaHeadSize * kDeltaHeadSize * 4;
inline constexpr int kDeltaInputs = 3 * kDeltaHeadSize + 8;  // q, k, v, then a and b, padded to 16 bytes
inline constexpr int kDeltaRingBytes = kDeltaRingRows * kDeltaInputs * 2;
inline constexpr int kDeltaHeadBytes = kDeltaStateBytes + kDeltaRingBytes;

inline int64_t layer_bytes(const AttentionShape& shape, KvType type) {
  return int64_t{2} * shape.kv_heads * kv_tile_bytes(shape.head_size, type);
}

inline int64_t layer_bytes(const DeltaShape& shape) { return int64_t{shape.value_heads} * kDeltaHeadBytes; }

}  // namespace lockstep::cuda
