// How a step's rows are grouped by adapter, and how adapters lie in memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/resources.h"
#include "backend/step.h"
#include "base/host_device.h"

namespace lockstep::cuda {

// The sides of an m16n8k16 MMA: a tile of tokens, and a tile of ranks, to which every rank is padded with zeros.
inline constexpr int kLoraTokens = 16;
inline constexpr int kRankTile = 16;

// The order of summation of in * a^T, which is part of the numerics. Each warp of a block sums kShrinkWarpCols inputs,
// the block adds its warps first to last, and the reader so adds the blocks' split-K parts.
inline constexpr int kShrinkWarps = 8;
inline constexpr int kShrinkWarpCols = 128;
inline constexpr int kShrinkPartCols = kShrinkWarps * kShrinkWarpCols;

// A warp of the second product has up to a strip of outputs, in units of which each lane has four.
inline constexpr int kUnitOutputs = 16;
inline constexpr int kStripUnits = 4;
inline constexpr int kStripOutputs = kStripUnits * kUnitOutputs;
inline constexpr int kExpandWarps = 4;

inline constexpr int kMaxLoraParts = 8;

// Rows of a step that have one adapter.
struct LoraTile {
  int32_t adapter = 0;             // 0 is none
  int32_t rows[kLoraTokens] = {};  // NOLINT(modernize-avoid-c-arrays): device code cannot call std::array; -1 pads
};

// Every row of the step, or none if no sequence has an adapter.
std::vector<LoraTile> plan_lora_tiles(const Step& step);

// A slot begins with one of these for each part.
struct UpdateHeader {
  int32_t rank_tiles = 0;
  float scale = 0;
};

inline constexpr int64_t kSlotHeaderBytes = 128;
static_assert(kMaxLoraParts * sizeof(UpdateHeader) <= kSlotHeaderBytes);

// Where one part's update lies in a slot. All values are BF16.
//   a   [rank][inputs]
//   b   [rank tile][strip][unit][lane][8], as B operands. Lane 4 g + t has, for j = 0 and 1, ranks 2 t, 2 t + 1, 2 t +
//   8
//       and 2 t + 9 of the unit's output 4 (g / 2) + 2 j + g % 2. So its sums are outputs 4 t to 4 t + 3.
// Strips lie at multiples of kStripOutputs among the matrix's outputs, and hold zeros for the rows of other parts.
struct UpdatePlace {
  int first_output = 0;  // 0 for both parts of a gated matrix
  int first_strip = 0;
  int strips = 0;
  int64_t a = 0;  // in bytes
  int64_t b = 0;
};

inline constexpr int kStripBytes = kStripOutputs * kRankTile * 2;

struct LoraLayout {
  int inputs = 0;
  int outputs = 0;  // after gating
  int rank_tiles = 0;
  int k_parts = 0;
  int parts = 0;
  UpdatePlace places[kMaxLoraParts];  // NOLINT(modernize-avoid-c-arrays)
  int64_t slot_bytes = 0;
};

// Slot 0, for the rows without an adapter, is only a header of zeros.
LOCKSTEP_HOST_DEVICE constexpr int64_t slot_offset(const LoraLayout& layout, int slot) {
  return slot == 0 ? 0 : kSlotHeaderBytes + (slot - 1) * layout.slot_bytes;
}

// Fails for a shape that the kernels cannot run.
LoraLayout plan_lora_layout(const AdapterShape& shape);
// All the bytes of a slot.
std::vector<uint8_t> pack_updates(const AdapterShape& shape, std::span<const LowRankUpdate> updates);

// The workspace is [the base GEMM's FP32 results | the first product's split-K parts].
struct LoraWorkspace {
  int stride = 0;  // of the results
  int64_t low = 0;
  int64_t bytes = 0;
};

LoraWorkspace plan_lora_workspace(const AdapterShape& shape, int tokens);

}  // namespace lockstep::cuda
