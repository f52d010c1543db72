#pragma once

// Blocks of 256 values whose group scales are themselves quantised. blocks.h describes the interface.

#include <cstdint>

#include "formats/blocks_linear.h"
#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// Bit i of a 32-byte plane that holds value i in bit i / 32 of byte i % 32.
LOCKSTEP_HOST_DEVICE inline int plane_bit(const uint8_t* plane, int i) { return (plane[i % 32] >> (i / 32)) & 1; }

// Two bits of value i from runs of 32 bytes, each of which holds 128 values.
LOCKSTEP_HOST_DEVICE inline int plane_pair(const uint8_t* runs, int i) {
  return (runs[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2)) & 3;
}

// Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minimums in 12 bytes.
LOCKSTEP_HOST_DEVICE inline int k_quant_scale(const uint8_t* packed, int group) {
  return group < 4 ? packed[group] & 63 : (packed[group + 4] & 15) | ((packed[group - 4] >> 6) << 4);
}

LOCKSTEP_HOST_DEVICE inline int k_quant_minimum(const uint8_t* packed, int group) {
  return group < 4 ? packed[group + 4] & 63 : (packed[group + 4] >> 4) | ((packed[group] >> 6) << 4);
}

// [32 bytes of third bits | 64 bytes of low pairs | sixteen 6-bit scales | f16 scale]
struct Q3_K {
  static constexpr DType kType = DType::kQ3_K;
  static constexpr int kValues = 256;
  static constexpr int kBytes = 110;
  static constexpr int kGroup = 16;
  static constexpr int kBits = 3;
  static constexpr bool kHasOffset = false;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return plane_pair(block + 32, i) | (plane_bit(block, i) << 2);
  }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code - 4; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int group) {
    const int low = split_nibble<8>(block + 96, group);
    const int high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
    return load_f16(block + 108) * static_cast<float>((low | (high << 4)) - 32);
  }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* /*block*/, int /*group*/) { return 0; }
};

// [f16 scale | f16 scale of minimums | 12 bytes of scales and minimums | 128 bytes of nibbles]
struct Q4_K {
  static constexpr DType kType = DType::kQ4_K;
  static constexpr int kValues = 256;
  static constexpr int kBytes = 144;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 4;
  static constexpr bool kHasOffset = true;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) { return split_nibble<32>(block + 16, i); }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int group) {
    return load_f16(block) * static_cast<float>(k_quant_scale(block + 4, group));
  }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* block, int group) {
    return -(load_f16(block + 2) * static_cast<float>(k_quant_minimum(block + 4, group)));
  }
};

// Q4_K with 32 bytes of fifth bits before the nibbles.
struct Q5_K {
  static constexpr DType kType = DType::kQ5_K;
  static constexpr int kValues = 256;
  static constexpr int kBytes = 176;
  static constexpr int kGroup = 32;
  static constexpr int kBits = 5;
  static constexpr bool kHasOffset = true;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<32>(block + 48, i) | (plane_bit(block + 16, i) << 4);
  }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int group) {
    return load_f16(block) * static_cast<float>(k_quant_scale(block + 4, group));
  }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* block, int group) {
    return -(load_f16(block + 2) * static_cast<float>(k_quant_minimum(block + 4, group)));
  }
};

// [128 bytes of low nibbles | 64 bytes of high pairs | 16 signed scales | f16 scale]
struct Q6_K {
  static constexpr DType kType = DType::kQ6_K;
  static constexpr int kValues = 256;
  static constexpr int kBytes = 210;
  static constexpr int kGroup = 16;
  static constexpr int kBits = 6;
  static constexpr bool kHasOffset = false;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* block, int i) {
    return split_nibble<64>(block, i) | (plane_pair(block + 128, i) << 4);
  }
  LOCKSTEP_HOST_DEVICE static int level(int code) { return code - 32; }
  LOCKSTEP_HOST_DEVICE static float scale(const uint8_t* block, int group) {
    return load_f16(block + 208) * static_cast<float>(Q8_0::level(block[192 + group]));
  }
  LOCKSTEP_HOST_DEVICE static float offset(const uint8_t* /*block*/, int /*group*/) { return 0; }
};

}  // namespace lockstep
