#pragma once

#include <vector>

#include "backend/cuda/gemm/native/plan.h"
#include "backend/resources.h"
#include "base/integers.h"

namespace lockstep::cuda {

// Two row tiles of FP32 weights this wide fit the buffer through which weights are loaded.
inline constexpr int kMaxInputs = 3 << 16;

// A row of inputs this wide fits any GPU's shared memory, through which act-order gathers it.
inline constexpr int kMaxReorderedInputs = 3 << 14;

// A run of adjacent parts of a matrix that share one packing, and so one launch. Its memory is [weight tiles | RowTerms
// for each row | BlockScales | order of columns].
struct Submatrix {
  GemmShape shape;
  int first_part = 0;
  int parts = 0;
  int first_output = 0;
  int outputs = 0;
  bool gated = false;
  Gating gating;
  InputType input = InputType::kBf16;
  int inputs = 0;
  bool reorders_inputs = false;

  int64_t weight_bytes() const { return int64_t{shape.row_tiles} * shape.k_tiles * weight_tile_bytes(shape.packing); }
  int padded_rows() const { return round_up(shape.row_tiles, kWgmmaRowTiles) * kTileRows; }
  // The row terms follow the weight tiles.
  int64_t terms_offset() const { return round_up(weight_bytes(), int64_t{kSubmatrixAlignment}); }
  int64_t block_scales_offset() const { return terms_offset() + padded_rows() * int64_t{sizeof(RowTerms)}; }
  int64_t blocks() const { return shape.packing == Packing::kNativeFp8 ? weight_bytes() / kFp8BlockBytes : 0; }
  int64_t order_offset() const {
    return block_scales_offset() + round_up(blocks() * int64_t{sizeof(BlockScale)}, int64_t{kSubmatrixAlignment});
  }
  int64_t bytes() const { return order_offset() + (reorders_inputs ? round_up(2 * inputs, kSubmatrixAlignment) : 0); }
};

// Where the GPU has no tensor cores for a quantised type, both operands are quantised and then expanded to BF16.
struct InputRule {
  int activation_bits = 16;
  GpuFeatures features;
  // Experts read their inputs where they lie, so under act-order their weights are expanded to BF16 at load.
  bool can_reorder = false;
};

bool have_same_column_order(const MatrixView& a, const MatrixView& b);

// A gated matrix is one submatrix, or two plain ones if its parts differ in packing. Fails on a shape that cannot run.
std::vector<Submatrix> plan_submatrices(const MatrixSource& source, const InputRule& rule = {});

}  // namespace lockstep::cuda
