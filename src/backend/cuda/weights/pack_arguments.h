// Packing a matrix at load.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "formats/matrix_view.h"

namespace lockstep::cuda {

// Rows [first_row, first_row + view.rows) of a packed matrix, as they lie in a file. `view` points to device memory.
struct PackSource {
  MatrixView view;
  int first_row = 0;
  int scale_row_skew = 0;  // rows of the first block of scales that lie before the view
};

struct PackArgs {
  uint64_t* stamp = nullptr;
  PackSource sources[kMaxPackSources];  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array
  int source_count = 0;
  bool gated = false;      // two sources, whose first_row counts rows of their own
  bool saturates = false;  // FP8's NaN codes become the largest numbers, as FP8 tensor cores would spread them
  uint8_t* weight_tiles = nullptr;
  int first_row_tile = 0;
  int k_tiles = 0;
};

// A warp packs one weight tile; the grid is (weight tiles / kPackWarps, row tiles).
inline constexpr int kPackWarps = 4;
Kernel<PackArgs> pack_kernel(Packing packing);

}  // namespace lockstep::cuda
