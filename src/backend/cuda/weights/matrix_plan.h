#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/gemm/native/plan.h"

namespace lockstep::cuda {

// Neighbouring parts of a matrix that share a packing, and so a launch.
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

  int64_t weight_bytes() const { return int64_t{shape.row_tiles} * shape.k_tiles * weight_tile_bytes(shape.packing); }
  int padded_rows() const { return round_up(shape.row_tiles, kWgmmaRowTiles) * kTileRows; }
  // The row terms follow the weight tiles.
  int64_t terms_offset() const { return round_up(weight_bytes(), int64_t{kSubmatrixAlignment}); }
  int64_t block_scales_offset() const { return terms_offset() + padded_rows() * int64_t{sizeof(RowTerms)}; }
  int64_t blocks() const { return shape.packing == Packing::kNativeFp8 ? weight_bytes() / kFp8BlockBytes : 0; }
  int64_t bytes() const {
    return block_scales_offset() + round_up(blocks() * int64_t{sizeof(BlockScale)}, int64_t{kSubmatrixAlignment});
  }
};

// Hopper has tensor cores for FP8 and sm_120 for NVFP4. On the other card both operands are expanded to BF16.
struct InputRule {
  int activation_bits = 16;
  bool has_wgmma = true;
};

// A gated matrix is one submatrix, or two plain ones if its parts differ in packing. Fails on a shape that cannot run.
std::vector<Submatrix> plan_submatrices(const MatrixSource& source, const InputRule& rule = {});

}  // namespace lockstep::cuda
