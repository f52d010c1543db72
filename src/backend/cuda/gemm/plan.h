// The order of summation of a GEMM, and what the plans of all its kernels share.
#pragma once

#include <cstdint>

#include "backend/cuda/runtime/features.h"
#include "backend/cuda/weights/packing.h"

namespace lockstep::cuda {

// The order of summation that every kernel keeps for a matrix. The inputs are cut into `k_parts` equal split-K parts.
// Each part is one run of k16 MMA steps from zero, and the parts are added first to last in FP32. mma.sync and wgmma
// round such steps alike, so the choice of kernel changes no bit.
struct GemmShape {
  Packing packing = Packing::kBf16;
  int row_tiles = 0;
  int k_tiles = 0;  // weight tiles in a row tile
  int k_parts = 1;
  bool operator==(const GemmShape&) const = default;
};

inline constexpr int kMaxKParts = 8;

// Enough split-K parts that a GEMV keeps a usual GPU busy. It depends on the matrix alone, and is part of the numerics.
int choose_k_parts(int row_tiles, int k_tiles, bool gated);

// What is done with a finished sum.
enum class Epilogue : uint8_t {
  kActivation,
  kFloat,
  kGated,          // a row tile is 8 gate rows, then their 8 up rows
  kAddToResidual,  // in a fused GEMV only
  kPartials,       // not in a fused GEMV: one raw FP32 plane per split-K part, for a later kernel to add up
};

inline constexpr int kGemvTokens = 16;  // up to here, a GEMM joins a fused GEMV
inline constexpr int kMmaWarps = 12;
inline constexpr int kWgmmaRowTiles = 8;  // of two warpgroups, and of a block of the grouped GEMM
inline constexpr int kMaxStages = 16;

// Keeps the stages of different packings about the same size.
LOCKSTEP_HOST_DEVICE constexpr int mma_stage_tiles(Packing packing) {
  return weight_tile_bytes(packing) <= 768 ? 2 : 1;
}

}  // namespace lockstep::cuda
