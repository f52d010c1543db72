#pragma once

// Between a file's quantised blocks and the panels of layout.h.

#include <array>

#include "backend/cpu/simd/kernels.h"
#include "formats/matrix_view.h"

namespace lockstep::cpu {

// level + bias for each 4-bit code.
std::array<uint8_t, 16> level_table(DType type);

// `panel` starts zeroed, which leaves missing rows and columns with a scale of zero.
void pack_quantized_panel(const MatrixView& source, int first_row, int rows, uint8_t* panel);

// The stored values, before any scale of the whole row.
void unpack_quantized_row(const PanelFormat& format, const uint8_t* panel, int64_t lane, float* out);

}  // namespace lockstep::cpu
