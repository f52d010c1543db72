#pragma once

// Between a file's quantised blocks and the panels of layout.h.

#include <algorithm>
#include <array>
#include <bit>

#include "backend/cpu/simd/kernels.h"
#include "formats/matrix_view.h"
#include "formats/traits.h"

namespace lockstep::cpu {

// Every code and scale keeps its width. Levels too far apart for the code's bits are looked up in a table.
template <BlockFormat Block>
constexpr QuantLayout quant_layout() {
  int lowest = 0;
  int highest = 0;
  for (int code = 0; code < 1 << Block::kBits; ++code) {
    lowest = std::min(lowest, Block::level(code));
    highest = std::max(highest, Block::level(code));
  }
  const bool has_table = highest - lowest >= 1 << Block::kBits;
  return {.bits = Block::kBits,
          .groups = kBlockCols / Block::kGroup,
          .scales = Block::kScales,
          .bias = has_table ? static_cast<int>(std::bit_ceil<unsigned>(std::max(-lowest, highest + 1))) : -lowest,
          .has_table = has_table,
          .has_offset = Block::kHasOffset};
}

// level + bias for each 4-bit code.
std::array<uint8_t, 16> level_table(DType type);

int64_t quantized_panel_bytes(const PanelFormat& format);

// `panel` starts zeroed, which leaves missing rows and columns with a scale of zero.
void pack_quantized_panel(const MatrixView& source, int first_row, int rows, uint8_t* panel);

// The stored values, before any scale of the whole row.
void unpack_quantized_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out);

}  // namespace lockstep::cpu
