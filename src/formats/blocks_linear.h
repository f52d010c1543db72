#pragma once

// Blocks of 32 evenly spaced levels with one scale. blocks.h describes the interface.

#include <cstdint>

#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// Value i of a run whose first half lies in the low nibbles of `kRunBytes` bytes and second half in the high ones.
template <int kRunBytes>
LOCKSTEP_HOST_DEVICE inline int split_nibble(const uint8_t* runs, int i) {
  return (runs[i / (2 * kRunBytes) * kRunBytes + i % kRunBytes] >> (i / kRunBytes % 2 * 4)) & 15;
}

LOCKSTEP_HOST_DEVICE inline int bit_at(const uint8_t* bits, int i) { return (bits[i / 8] >> (i % 8)) & 1; }

// [f16 scale | 16 bytes of nibbles]
struct Q4_0 {
  static constexpr DType kType = DType::kQ4_0;
  static constexpr int kValues = 32;
  static constexpr int kBytes = 18;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 4;
  static constexpr bool kHasOffset = false;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 2, i); }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code - 8; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int /*group*/) { return load_f16(block); }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* /*block*/, int /*group*/) { return 0; }
};

// [f16 scale | f16 offset | 16 bytes of nibbles]
struct Q4_1 {
  static constexpr DType kType = DType::kQ4_1;
  static constexpr int kValues = 32;
  static constexpr int kBytes = 20;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 4;
  static constexpr bool kHasOffset = true;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<16>(block + 4, i); }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int /*group*/) { return load_f16(block); }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* block, int /*group*/) { return load_f16(block + 2); }
};

// [f16 scale | 32 fifth bits | 16 bytes of nibbles]
struct Q5_0 {
  static constexpr DType kType = DType::kQ5_0;
  static constexpr int kValues = 32;
  static constexpr int kBytes = 22;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 5;
  static constexpr bool kHasOffset = false;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<16>(block + 6, i) | (bit_at(block + 2, i) << 4);
  }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code - 16; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int /*group*/) { return load_f16(block); }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* /*block*/, int /*group*/) { return 0; }
};

// [f16 scale | f16 offset | 32 fifth bits | 16 bytes of nibbles]
struct Q5_1 {
  static constexpr DType kType = DType::kQ5_1;
  static constexpr int kValues = 32;
  static constexpr int kBytes = 24;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 5;
  static constexpr bool kHasOffset = true;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<16>(block + 8, i) | (bit_at(block + 4, i) << 4);
  }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int /*group*/) { return load_f16(block); }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* block, int /*group*/) { return load_f16(block + 2); }
};

// [f16 scale | 32 signed bytes]
struct Q8_0 {
  static constexpr DType kType = DType::kQ8_0;
  static constexpr int kValues = 32;
  static constexpr int kBytes = 34;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 8;
  static constexpr bool kHasOffset = false;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return block[2 + i]; }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return (code ^ 128) - 128; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int /*group*/) { return load_f16(block); }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* /*block*/, int /*group*/) { return 0; }
};

}  // namespace lockstep
