// Where the values of the native packings lie. A weight tile is addressed by (row, column), a tile of inputs by
// (token, column).
#pragma once

#include "backend/cuda/weights/packing.h"

namespace lockstep::cuda {

constexpr bool is_native(Packing packing) { return packing == Packing::kNativeFp8 || packing == Packing::kNativeNvfp4; }

// Two FP8 weight tiles make a block: 16 rows of 128 bytes under the 128-byte swizzle, as wgmma reads them.
inline constexpr int kFp8BlockCols = 2 * kTileCols;
inline constexpr int kFp8BlockBytes = kTileRows * kFp8BlockCols;

// One for each block, for its first and its last eight rows.
struct alignas(8) BlockScale {
  float upper = 1;
  float lower = 1;
};

// From the start of the row tile.
LOCKSTEP_HOST_DEVICE constexpr int fp8_offset(int row, int column) {
  return column / kFp8BlockCols * kFp8BlockBytes + row * kFp8BlockCols + (column % kFp8BlockCols ^ row % 8 * 16);
}

// An operand of the block-scaled mma. Weights have 16 rows and inputs 8, each of 64 columns:
//   [lane 4 g + t][half of the columns][row g, then g + 8][8 E2M1 codes, from column 8 t of that half]
//   [row][4 E4M3 scales, one for each 16 columns]
template <int kRows>
struct Nvfp4Operand {
  static constexpr int kRegisters = kRows / 4;
  static constexpr int kCodeBytes = kRows * kTileCols / 2;
  static constexpr int kBytes = kCodeBytes + 4 * kRows;
  static constexpr int kGroupCols = 16;

  // An even column takes the low half of the byte.
  LOCKSTEP_HOST_DEVICE static constexpr int code_offset(int row, int column) {
    const int lane = row % 8 * 4 + column % 32 / 8;
    return lane_codes(lane) + 4 * (column / 32 * (kRows / 8) + row / 8) + column % 8 / 2;
  }
  LOCKSTEP_HOST_DEVICE static constexpr int scale_offset(int row, int column) {
    return kCodeBytes + 4 * row + column / kGroupCols;
  }

  // What a lane loads.
  LOCKSTEP_HOST_DEVICE static constexpr int lane_codes(int lane) { return lane * 4 * kRegisters; }
  LOCKSTEP_HOST_DEVICE static constexpr int lane_scales(int lane) {
    return scale_offset((lane / 4 + 8 * lane) % kRows, 0);
  }
};

using Nvfp4Weights = Nvfp4Operand<kTileRows>;
using Nvfp4Inputs = Nvfp4Operand<8>;
static_assert(Nvfp4Weights::kBytes == weight_tile_bytes(Packing::kNativeNvfp4));

}  // namespace lockstep::cuda
