// The plan of the wgmma GEMMs, for expanded weights and for native FP8.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/cuda/gemm/plan.h"
#include "backend/cuda/weights/native_layout.h"
#include "base/integers.h"

namespace lockstep::cuda {

// A warpgroup multiplies this many weight rows by all tokens of its block's tile.
inline constexpr int kGroupRowTiles = 4;
inline constexpr int kGroupRows = kGroupRowTiles * kTileRows;

// A k-slice is 128 bytes of each token's inputs: 64 columns of BF16, or 128 of FP8.
inline constexpr int kSliceBytes = 128;

// L2 delivers too little for every block to load its own operands. So two blocks with neighbouring tiles may form a
// cluster, in which each loads half of what they have in common and multicasts it.
enum class Sharing : uint8_t { kNone, kInputs, kWeights };

struct WgmmaTile {
  int groups = 1;  // consumer warpgroups
  int tokens = 0;
  Sharing sharing = Sharing::kNone;

  LOCKSTEP_HOST_DEVICE constexpr int cluster() const { return sharing == Sharing::kNone ? 1 : 2; }
  LOCKSTEP_HOST_DEVICE constexpr int cluster_rows() const { return sharing == Sharing::kInputs ? 2 : 1; }
  LOCKSTEP_HOST_DEVICE constexpr int cluster_tokens() const { return sharing == Sharing::kWeights ? 2 : 1; }
};

// The k-slices of a stage. With FP8, a lone warpgroup with few tokens needs several to hide the latency of wgmma.
LOCKSTEP_HOST_DEVICE constexpr int stage_slices(bool is_fp8, int groups, int tokens) {
  if (!is_fp8 || groups > 1 || tokens > 64) return 1;
  return tokens > 32 ? 2 : 4;
}

// Such tiles take registers from a whole warpgroup of producers. The others have just two producer warps.
LOCKSTEP_HOST_DEVICE constexpr bool trades_registers(bool is_fp8, int groups, int tokens) {
  return is_fp8 ? groups > 1 && tokens > 64 : tokens > 32;
}

// Only these tiles of expanded weights have the registers for a second accumulator, to add split-K parts in place.
LOCKSTEP_HOST_DEVICE constexpr bool tile_reduces(int groups, int tokens) { return tokens <= (groups > 2 ? 64 : 176); }

// This tile's kernel has no code to store results directly. With that code, ptxas gives its main loop conflicts of
// register banks, which cost it 6%.
LOCKSTEP_HOST_DEVICE constexpr bool tile_only_stages(bool is_fp8, int tokens) { return is_fp8 && tokens == 256; }

inline constexpr int kRingBarrierBytes = 3 * kMaxStages * 8;

struct WgmmaPlan {
  WgmmaTile tile;
  int splits = 1;  // work items for each tile: 1, or k_parts with Epilogue::kPartials
  int slices = 0;  // of a work item
  // A work item is a cluster's tiles. Items go through all rows for one band of tokens after another, so that a band's
  // inputs stay in L2.
  int row_items = 0;  // counting each split
  int token_items = 0;
  int band_items = 0;
  int blocks = 0;
  int threads = 0;
  int in_flight = 0;        // stages of weights that are requested and have not arrived
  int lead_stages = 0;      // the next kernel may start when so many stages are left to request; -1 for at once
  bool reads_once = false;  // so the weights should not push activations out of L2

  // Shared memory is [stages of inputs and weights | staged results | token scales | barriers].
  int stages = 0;
  int input_stage_bytes = 0;
  int weight_stage_bytes = 0;
  int stage_bytes = 0;   // both, and padding
  int staged_bytes = 0;  // for each warpgroup; 0 if results go straight from the registers
  int shared_bytes = 0;

  int64_t cycles = 0;  // roughly, with the kernel that adds the splits

  LOCKSTEP_HOST_DEVICE constexpr int items() const { return row_items * token_items; }
  int tiles() const { return items() * tile.cluster(); }
  int rounds() const { return ceil_div(tiles(), blocks); }
};

struct WgmmaProblem {
  GemmShape shape;
  int tokens = 0;
  Epilogue epilogue = Epilogue::kActivation;  // never kPartials; kAddToResidual if an RMSNorm takes the result
  bool is_aligned = true;                     // the output starts at a multiple of 16 bytes, as TMA needs
};

// Every way to run it, each of which gives the same bits.
std::vector<WgmmaPlan> wgmma_plans(const WgmmaProblem& problem, const GpuFeatures& features);
// The quickest of those.
WgmmaPlan plan_wgmma_gemm(const WgmmaProblem& problem, const GpuFeatures& features);
// The plan that runs it beside `other`, on the SMs which that leaves free in its last round. None if it ends sooner
// split, after `other`.
std::optional<WgmmaPlan> plan_beside(const WgmmaProblem& problem, const WgmmaPlan& other, const GpuFeatures& features);

}  // namespace lockstep::cuda
