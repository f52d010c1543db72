// How blocks of keys pass through an attention block's shared memory. The warps that weigh the values fetch a block,
// others score it and leave their weights beside it, and the first use them and fetch the next block over it.
#pragma once

#include "backend/cuda/kernels/arithmetic.cuh"
#include "backend/cuda/kernels/latent_arguments.h"

namespace lockstep::cuda {

inline constexpr int kScoreThreads = 128;
inline constexpr int kValueThreads = 256;
inline constexpr int kLatentThreads = kScoreThreads + kValueThreads;
inline constexpr int kScoreBarrier = 1;
inline constexpr int kValueBarrier = 2;

// A stage is panels of 64 columns under the 128-byte swizzle. The last holds the shared keys, and then the weights.
inline constexpr int kLatentPanels = kLatentSize / 64;
inline constexpr int kKeyPanelBytes = kKeyBlock * 128;
inline constexpr int kKeyStageBytes = (kLatentPanels + 1) * kKeyPanelBytes;
inline constexpr int kMostKeyStages = 4;

// Where 16 bytes of a row lie in a panel.
__device__ inline int swizzled_unit(int row, int unit) { return row * 128 + (unit ^ row % 8) * 16; }

// Four lanes share a pair of rows, 8 apart. Each note has a value for both.
template <int kRows>
struct RingNotes {
  // What the total and the segment are multiplied by. The last segment has a note of its own: it may be short.
  float4 folds[2][kRows / 2];
  float2 inverse_weights[kRows / 2];
  float2 rescales[kMostKeyStages][kRows / 2];
  uint64_t full[kMostKeyStages];
  uint64_t scored[kMostKeyStages];

  __device__ void start() {
    if (threadIdx.x < kMostKeyStages) {
      barrier_init(shared_address(&full[threadIdx.x]), kValueThreads);
      barrier_init(shared_address(&scored[threadIdx.x]), 2 * kRows);
    }
    __syncthreads();
  }
};

struct RingPlace {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

// Where the 8 x 8 matrix of weights for these groups of rows and keys lies in a stage.
__device__ inline int weights_offset(int row_group, int key_group) {
  return kLatentPanels * kKeyPanelBytes + (row_group * (kKeyBlock / 8) + key_group) * 128;
}

// Row `row` of an item's tile. Rows beyond the last repeat it.
struct TileRow {
  __device__ TileRow(const LatentArgs& args, const LatentItem& item, int row) {
    const int place = item.first_head + min(row, item.rows - 1);
    const int token = place / args.shape.heads;
    step_row = item.first_row + token;
    head = place - token * args.shape.heads;
    visible = item.visible + token;
  }

  int step_row;
  int head;
  int visible;
};

// Eight threads fetch a key. Keys beyond the item's end become zeros.
template <int kPanels>
class KeyFetcher {
 public:
  __device__ KeyFetcher(const LatentArgs& args, const LatentItem& item, uint8_t* stages, uint64_t* full, int thread)
      : args_(args),
        source_((item.is_listed != 0 ? args.lists : args.pages) + item.source),
        shift_(item.is_listed != 0 ? 2 : 6),
        end_key_(item.end_key),
        to_(shared_address(stages) + swizzled_unit(thread / 8, thread % 8)),
        full_(shared_address(full)),
        key_(item.first_key + thread / 8) {
    static_assert(kPoolTokens == 1 << 2 && kPageTokens == 1 << 6);
  }

  // Fills the ring, and waits for the previous kernel as late as it can.
  __device__ void start(const LatentItem& item, int stages) {
    int stage = 0;
    if (item.is_listed == 0) look_up();
#pragma unroll 1
    for (; stage < stages && item.first_key + (stage + 1) * kKeyBlock <= item.old_keys; ++stage) fetch(stage);
    wait_for_previous_kernel();
    if (item.is_listed != 0) look_up();
#pragma unroll 1
    for (; stage < stages; ++stage) fetch(stage);
  }

  // Fetches the next block, if there is one.
  __device__ void fetch(int stage) {
    if (key_ / kKeyBlock * kKeyBlock >= end_key_) return;
    const uint32_t slot = entry_ << shift_ | (key_ & ((1 << shift_) - 1));
    const uint8_t* from = args_.layer + slot / kPageTokens * args_.page_bytes +
                          (slot % kPageTokens * kPanels * 128 + threadIdx.x % 8 * 16);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      async_copy(to_ + stage * kKeyStageBytes + panel * kKeyPanelBytes, from + panel * 128, key_ < end_key_);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full_ + 8 * stage) : "memory");
    key_ += kKeyBlock;
    look_up();
  }

 private:
  __device__ void look_up() { entry_ = key_ < end_key_ ? source_[key_ >> shift_] : 0; }

  const LatentArgs& args_;
  const int32_t* const source_;  // of pools or of pages
  const int shift_;
  const uint32_t end_key_;
  const uint32_t to_;
  const uint32_t full_;
  uint32_t key_;
  uint32_t entry_ = 0;
};

}  // namespace lockstep::cuda
