// The ring through which blocks of 32 keys pass in both MLA kernels. A latent is key and value, so it is loaded once:
//   1. The value warps request a block, which completes the stage's `full` barrier.
//   2. The scoring warps multiply, write the softmax weights into the stage and their factors into RingNotes, and
//      arrive at `scored`.
//   3. The value warps multiply the weights by the same latents, sync with one another, and request the next block.
#pragma once

#include "backend/cuda/mla/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {

inline constexpr int kScoreThreads = 128;
inline constexpr int kValueThreads = 256;
inline constexpr int kLatentThreads = kScoreThreads + kValueThreads;
inline constexpr int kScoreBarrier = 1;
inline constexpr int kValueBarrier = 2;

// A stage is nine panels of 32 keys by 64 columns, under the 128-byte swizzle. The last holds the shared keys, and the
// softmax weights once those have been scored.
inline constexpr int kLatentPanels = kLatentSize / 64;
inline constexpr int kKeyPanelBytes = kKeyBlock * 128;
inline constexpr int kKeyStageBytes = (kLatentPanels + 1) * kKeyPanelBytes;
inline constexpr int kMostKeyStages = 4;

// Where 16 bytes of a row lie in a panel.
__device__ inline int swizzled_unit(int row, int unit) { return row * 128 + (unit ^ row % 8) * 16; }

// What the scoring warps pass to the value warps. Each entry serves the pair of rows, 8 apart, that four lanes share.
template <int kRows>
struct RingNotes {
  // The factors of SplitMerge. The last split has its own entry: it may be short, and end before the other is read.
  float4 merges[2][kRows / 2];
  float2 inverse_weights[kRows / 2];
  float2 rescales[kMostKeyStages][kRows / 2];
  uint64_t full[kMostKeyStages];
  uint64_t scored[kMostKeyStages];

  __device__ void start() {
    if (threadIdx.x < kMostKeyStages) {
      barrier_init(shared_address(&full[threadIdx.x]), kIsAmpere ? kValueThreads / 32 : 1);
      barrier_init(shared_address(&scored[threadIdx.x]), 2 * kRows);
      fence_async_proxy();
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

// Each of the eight warps fetches one panel of a block, or one pool of a listed block. What lies beyond the item's end
// is masked, and like everything in a page it is finite.
template <int kPanels>
class KeyFetcher {
 public:
  __device__ KeyFetcher(const LatentArgs& args, const LatentItem& item, uint8_t* stages, uint64_t* full, int warp)
      : args_(args),
        item_(item),
        stages_(shared_address(stages)),
        full_(shared_address(full)),
        warp_(warp),
        key_(item.first_key) {
    static_assert(kValueThreads / 32 == kLatentPanels && kValueThreads / 32 * kPoolTokens == kKeyBlock);
  }

  // Fills the ring, and waits for the previous kernel as late as it can.
  __device__ void start(int stages) {
    if (threadIdx.x == kScoreThreads) prefetch_tensor_map(item_.is_listed ? args_.pool_map : args_.block_map);
    if (item_.is_listed) wait_for_previous_kernel();
    look_ahead();
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      if (key_ + kKeyBlock > item_.old_keys) wait_for_previous_kernel();
      fetch(stage);
    }
    wait_for_previous_kernel();
  }

  // Fetches the next block, if there is one.
  __device__ void fetch(int stage) {
    if (key_ >= item_.end_key) return;
    const uint32_t entry = __shfl_sync(kFullWarp, entries_, key_ / kKeyBlock);
    if constexpr (kIsAmpere) {
      copy_rows(entry, stages_ + stage * kKeyStageBytes, full_ + 8 * stage);
    } else if (is_elected()) {
      request(entry, stages_ + stage * kKeyStageBytes, full_ + 8 * stage);
    }
    key_ += kKeyBlock;
    if (key_ / kKeyBlock % 32 == 0) look_ahead();
  }

 private:
  // True in one lane. Unlike `lane == 0`, elect.sync tells ptxas so, which spares a loop around each TMA request.
  __device__ static bool is_elected() {
    uint32_t elected;
    asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
    return elected != 0;
  }

  // Lane b finds the pool or the page for the block whose number is b modulo 32.
  __device__ void look_ahead() {
    const uint32_t key = key_ / (32 * kKeyBlock) * (32 * kKeyBlock) + threadIdx.x % 32 * kKeyBlock;
    const uint32_t own = key + (item_.is_listed ? warp_ * kPoolTokens : 0);
    const int32_t* entry = item_.is_listed ? args_.lists + own / kPoolTokens : args_.pages + own / kPageTokens;
    entries_ = own < item_.end_key ? entry[item_.source] : 0;
  }

  __device__ void request(uint32_t entry, uint32_t stage, uint32_t full) const {
    const uint64_t policy = l2_policy(item_.reads_alone);
    if (warp_ == 0) barrier_expect(full, kPanels * kKeyPanelBytes);
    if (item_.is_listed) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        tma_load(stage + panel * kKeyPanelBytes + warp_ * kPoolTokens * 128, args_.pool_map, full, policy, 64 * panel,
                 entry % kPagePools * kPoolTokens, entry / kPagePools);
      }
      return;
    }
#pragma unroll 1
    for (int panel = warp_; panel < kPanels; panel += kLatentPanels) {
      tma_load(stage + panel * kKeyPanelBytes, args_.block_map, full, policy, 64 * panel, key_ % kPageTokens, entry);
    }
  }

  // Without TMA each warp copies a pool's worth of rows, listed or not, and is one arrival.
  __device__ void copy_rows(uint32_t entry, uint32_t stage, uint32_t full) const {
    const int lane = threadIdx.x % 32;
    const int row = warp_ * kPoolTokens + lane / 8;
    const uint32_t page = item_.is_listed ? entry / kPagePools : entry;
    const int page_row = item_.is_listed ? entry % kPagePools * kPoolTokens + lane / 8 : key_ % kPageTokens + row;
    const uint8_t* from = args_.layer + page * args_.page_bytes + page_row * kPanels * 128 + lane % 8 * 16;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      async_copy(stage + panel * kKeyPanelBytes + swizzled_unit(row, lane % 8), from + panel * 128);
    }
    end_fill(full);
  }

  const LatentArgs& args_;
  const LatentItem& item_;
  const uint32_t stages_;
  const uint32_t full_;
  const int warp_;
  uint32_t key_;
  uint32_t entries_ = 0;
};

}  // namespace lockstep::cuda
