#pragma once

#include <cstdint>

#include "backend/cuda/weights/packing.h"

namespace lockstep::cuda {

inline constexpr int kLeastSharedBytes = 101376;  // sm_120
inline constexpr int kReservedBytesPerBlock = 1024;

// What a chain leaves to the attention or delta block that shares its multiprocessor.
inline constexpr int kMixerSharedBytes = 76 << 10;

// What a launch plan may know about the card. None of it may change a bit of the result.
struct Machine {
  int sms = 0;
  int shared_bytes = 0;  // the most that one block may use
  bool has_wgmma = false;
  int64_t scratch_bytes = 0;
};

// The arithmetic of a product: each output is `segments` equal runs of k16 steps, added from first to last.
struct ProductShape {
  Packing packing = Packing::kBf16;
  int row_tiles = 0;
  int slabs = 0;  // per row tile
  int segments = 1;
  bool operator==(const ProductShape&) const = default;
};

inline constexpr int kMaxSegments = 8;

// A function of the matrix alone: enough segments that a one-token product keeps every multiprocessor busy.
int choose_segments(int row_tiles, int slabs, bool gated);

// What is done with a finished sum.
enum class Finish : uint8_t {
  kActivation,
  kFloat,
  kGated,        // a row tile is 8 gate rows, then their 8 up rows
  kAddToStream,  // in a chain only
  kPartials,     // wide kernel only: one raw FP32 plane per segment, for a later kernel to add up
};

enum class ProductKernel : uint8_t {
  kNarrow,  // mma.sync; a warp owns one segment of one row tile
  kWide,    // wgmma; a block owns 8 row tiles
};

inline constexpr int kNarrowTokens = 8;  // up to here, a product is a link of a chain
inline constexpr int kNarrowMaxTokens = 32;
inline constexpr int kNarrowWarps = 12;
inline constexpr int kWideRowTiles = 8;
inline constexpr int kWideSmallTokens = 64;  // up to here, two blocks share a multiprocessor
inline constexpr int kMaxStages = 16;
// Each expert's tokens begin at a multiple of this in the sorted rows, so that TMA can store them in such pieces.
inline constexpr int kSortedRowUnit = 8;

// Keeps the stages of different packings about the same size.
LOCKSTEP_HOST_DEVICE constexpr int narrow_stage_slabs(Packing packing) { return slab_bytes(packing) <= 768 ? 2 : 1; }
// Only these tiles have the registers for a second accumulator, to add segments in place.
LOCKSTEP_HOST_DEVICE constexpr bool wide_tile_folds(int tile_tokens) {
  return tile_tokens > kWideSmallTokens && tile_tokens < 256;
}

struct ProductPlan {
  ProductKernel kernel = ProductKernel::kNarrow;
  int tile_tokens = 0;
  int store_tokens = 0;  // that the wide kernel stores at a time
  int block_row_tiles = 0;
  int token_tiles = 0;
  int splits = 1;  // work items per tile; above 1 the product ends in Finish::kPartials
  int row_blocks = 0;
  int items = 0;  // 0 in a grouped product, which learns its work on the GPU
  int blocks = 0;
  int threads = 0;
  // The next kernel starts when so many stages are left to request, and its first loads fill the pause between the two.
  int lead_stages = 0;

  // Shared memory is [input stages | epilogue | weight stages | token scales | barriers].
  int stages = 0;
  int input_stage_bytes = 0;
  int weight_stage_bytes = 0;
  int epilogue_bytes = 0;
  int stage_transfer_bytes = 0;  // what TMA delivers per stage, without padding
  int shared_bytes = 0;
};

inline constexpr int kTokenScaleBytes = 2 * 256 * 4;
inline constexpr int kBarrierBytes = 2 * kMaxStages * 8;

ProductPlan plan_product(const ProductShape& shape, int tokens, Finish finish, const Machine& machine);
// `shape` is one expert's, and has one segment.
ProductPlan plan_grouped_product(const ProductShape& shape, int tile_tokens, Finish finish, const Machine& machine);

}  // namespace lockstep::cuda
