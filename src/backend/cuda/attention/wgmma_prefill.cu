// Prefill attention through wgmma. A block takes 128 query rows against one KV head, in the order of summation of
// softmax.cuh. Warpgroups 0 and 1 have 64 rows each. Each scores the next block of keys before it multiplies this
// block's values, so that its softmax runs while the tensor cores are busy.
// Warpgroup 2 fills a ring with pieces of K and V: one thread with TMA, or all of it to dequantise an 8-bit cache.
#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/runtime/wgmma.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kGroupThreads = 128;

template <int kSize>
using WgmmaTile = AttentionTile<kSize, prefill_tile_columns(kSize), prefill_tile_columns(kSize)>;

template <int kSize>
constexpr int kRing = kSize < 256   ? 10
                      : kSize < 512 ? 5
                                    : 3;

// The ring of heads of 512 has no room to run a block ahead. With an 8-bit cache, dequantising sets the pace, and gets
// the registers.
template <int kSize, KvType kType>
constexpr bool kScoresAhead = kSize < 512 && kType == KvType::k16Bit;

// Pieces of key and value tiles pass through the ring.
template <int kSize>
struct WgmmaShared {
  uint8_t ring[kRing<kSize>][WgmmaTile<kSize>::Piece::kBytes];
  uint8_t queries[kWgmmaTileRows * kSize * 2];
  uint64_t full[kRing<kSize>];
  uint64_t empty[kRing<kSize>];
};

// Fills the ring in the order in which the warpgroups multiply.
template <int kSize, KvType kType>
class Fetcher {
 public:
  __device__ Fetcher(const WgmmaTile<kSize>& tile, WgmmaShared<kSize>& shared) : tile_(tile), shared_(shared) {}

  __device__ void run() {
    if (kType == KvType::k16Bit && thread_ > 0) return;
    const uint8_t* behind = nullptr;  // the block whose values are still to come
#pragma unroll 1
    for (int key = tile_.item.first_key; key < tile_.item.end_key; key += kPageTokens) {
      const uint8_t* keys = key_tile(tile_.args, tile_.item.home, key, tile_.kv_head);
#pragma unroll 1
      for (int part = 0; part < kValuePart; ++part) fetch(keys, part);
      if (behind != nullptr) fetch(behind, kValuePart);
      const bool ends_split = key + kPageTokens >= min(tile_.item.split_end(key), tile_.item.end_key);
      behind = kScoresAhead<kSize, kType> && !ends_split ? keys : nullptr;
      if (behind == nullptr) fetch(keys, kValuePart);
    }
  }

 private:
  static constexpr int kValuePart = WgmmaTile<kSize>::kKeyPieces;

  __device__ void fetch(const uint8_t* keys, int part) {
    const auto piece = tile_.piece_of(keys, part);
    const uint32_t full = shared_address(&shared_.full[slot_]);
    barrier_wait(shared_address(&shared_.empty[slot_]), parity_);
    if constexpr (kType == KvType::k8Bit) {
      piece.template widen<kGroupThreads, prefill_tile_columns(kSize) / 16>(shared_.ring[slot_], thread_);
      fence_async_proxy();
      barrier_arrive(full);
    } else {
      barrier_expect(full, piece.kBytes);
      bulk_load(shared_address(shared_.ring[slot_]), piece.in_16_bits(), piece.kBytes, full);
    }
    if (++slot_ == kRing<kSize>) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  const WgmmaTile<kSize>& tile_;
  WgmmaShared<kSize>& shared_;
  const int thread_ = threadIdx.x % kGroupThreads;
  int slot_ = 0;
  uint32_t parity_ = 1;
};

// Like pin. With a range for loop the compiler would leave these arrays in local memory.
template <int kFragments>
__device__ inline void pin_fragments(float (&fragments)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) asm volatile("" : "+f"(fragments[i / 4][i % 4]));
}

template <int kSize, KvType kType>
class AttentionGroup {
 public:
  __device__ AttentionGroup(const WgmmaTile<kSize>& tile, WgmmaShared<kSize>& shared, int group)
      : tile_(tile), shared_(shared), group_(group) {}

  __device__ void run() {
    load_queries();
    Sums sums;
    if constexpr (kScoresAhead<kSize, kType>) {
      tile_.walk_kv_splits(sums, [&](int first, int end) { add_blocks(first, end, sums); });
    } else {
      tile_.walk_blocks(sums, [&](int key) { add_blocks(key, key + kPageTokens, sums); });
    }
    sync_threads(1 + group_, kGroupThreads);
    tile_.write_through(sums, shared_.queries, kWgmmaTileRows);
  }

 private:
  using Sums = typename WgmmaTile<kSize>::Sums;
  static constexpr int kColumns = prefill_tile_columns(kSize);
  // With both operands in shared memory, scoring would use all its bandwidth. So these k16 steps of the queries stay in
  // registers.
  static constexpr int kHeldSteps = kType == KvType::k8Bit ? 1 : kSize < 128 ? 4 : 8;

  __device__ void load_queries() {
    tile_.request_queries(shared_.queries, kWgmmaTileRows);
    commit_async_copies();
    wait_for_async_copies();
    fence_async_proxy();
    sync_threads(1 + group_, kGroupThreads);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      load_matrices(held_[step], shared_address(shared_.queries) +
                                     tile_offset(kWgmmaTileRows, tile_.first_row + lane % 16, 2 * step + lane / 16));
    }
  }

  __device__ void wait_for_piece(uint32_t zero = 0) const {
    barrier_wait(shared_address(&shared_.full[slot_]), parity_ | zero);
  }

  __device__ uint32_t take_slot() {
    const uint32_t slot = slot_;
    if (++slot_ == kRing<kSize>) {
      slot_ = 0;
      parity_ ^= 1;
    }
    return slot;
  }

  __device__ void release(uint32_t slot) const {
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&shared_.empty[slot]));
  }

  // Both of these start the MMAs on the next piece, which must have arrived, and return its slot.
  __device__ uint32_t start_scores(float (&scores)[8][4], int part) {
    const uint32_t slot = take_slot();
    const uint64_t queries = swizzled_tile_descriptor(shared_address(shared_.queries) + group_ * 64 * 128 +
                                                      part * kWgmmaTileRows * kColumns * 2);
    const uint64_t keys = swizzled_tile_descriptor(shared_address(shared_.ring[slot]));
    auto& flat_scores = reinterpret_cast<float(&)[32]>(scores);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint64_t key_step = keys + step / 4 * (kPanelBytes / 16) + step % 4 * 2;
      if (part == 0 && step < kHeldSteps) {
        wgmma(flat_scores, held_[step % kHeldSteps], key_step, step);
      } else {
        wgmma(flat_scores, queries + step / 4 * (kWgmmaTileRows * 8) + step % 4 * 2, key_step, 1);
      }
    }
    wgmma_commit();
    return slot;
  }

  __device__ uint32_t start_values(BlockWeights& block, Sums& sums) {
    const uint32_t slot = take_slot();
    const uint64_t values = swizzled_tile_descriptor(shared_address(shared_.ring[slot]), kPanelBytes);
    auto& weighted = reinterpret_cast<float(&)[kColumns / 2]>(sums.weighted);
    pin_fragments(sums.weighted);
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(block.weights[i / 4][i % 4]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma_transposed(weighted, block.weights[step], values + step * (16 * 128 / 16), 1);
    }
    wgmma_commit();
    return slot;
  }

  template <int kPending, int kFragments>
  __device__ void finish(uint32_t slot, float (&results)[kFragments][4]) const {
    wgmma_wait<kPending>();
    pin_fragments(results);
    release(slot);
  }

  __device__ void add_blocks(int first, int end, Sums& sums) {
    float scores[8][4];
    BlockWeights block;
#pragma unroll
    for (int part = 0; part < WgmmaTile<kSize>::kKeyPieces; ++part) {
      wait_for_piece();
      finish<0>(start_scores(scores, part), scores);
    }
    tile_.template mask<true>(first, scores);
    block.exponentiate(scores, tile_.score_scale());
    block.round(scores);
    sums.admit(block);
    wait_for_piece();
#pragma unroll 1
    for (int key = first + kPageTokens; kScoresAhead<kSize, kType> && key < end; key += kPageTokens) {
      const uint32_t key_slot = start_scores(scores, 0);
      wait_for_piece();
      const uint32_t value_slot = start_values(block, sums);
      finish<1>(key_slot, scores);
      tile_.template mask<true>(key, scores);
      block.exponentiate(scores, tile_.score_scale());
      // ptxas would move the whole softmax below the wait for the values, so this wait pretends to need its result.
      wait_for_piece((__float_as_uint(block.sum[0]) | __float_as_uint(block.sum[1])) & (gridDim.z - 1));
      finish<0>(value_slot, sums.weighted);
      block.round(scores);
      sums.admit(block);
    }
    finish<0>(start_values(block, sums), sums.weighted);
  }

  const WgmmaTile<kSize>& tile_;
  WgmmaShared<kSize>& shared_;
  const int group_;
  uint32_t held_[kHeldSteps][4];
  uint32_t slot_ = 0;
  uint32_t parity_ = 0;
};

template <int kSize, KvType kType>
__global__ void __launch_bounds__(3 * kGroupThreads, 1) wgmma_prefill(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<WgmmaShared<kSize>*>(bytes);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const WgmmaTile<kSize> tile(args, 16 * warp);
  const int live_warps = tile.live_rows() > kWgmmaTileRows / 2 ? 8 : 4;
  if (threadIdx.x < kRing<kSize>) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), kType == KvType::k8Bit ? kGroupThreads : 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), live_warps);
    fence_async_proxy();
  }
  __syncthreads();
  wait_then_allow_next(args.stamp);
  // The three warpgroups start with 168 registers for each thread.
  constexpr int kFetcherRegisters = kType == KvType::k8Bit ? 72 : 24;
  if (warp >= 2 * kGroupThreads / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFetcherRegisters));
    Fetcher<kSize, kType>(tile, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((3 * 168 - kFetcherRegisters) / 2));
    if (warp < live_warps) AttentionGroup<kSize, kType>(tile, shared, warp / 4).run();
  }
}

template <int kSize>
KernelShape<AttentionArgs> shape_of(KvType type) {
  const auto kernel =
      type == KvType::k8Bit ? wgmma_prefill<kSize, KvType::k8Bit> : wgmma_prefill<kSize, KvType::k16Bit>;
  return {{kernel, kTma | kWgmma}, 3 * kGroupThreads, sizeof(WgmmaShared<kSize>)};
}

}  // namespace

KernelShape<AttentionArgs> wgmma_prefill_kernel(int head_size, KvType type) {
  return for_head_size(head_size, [type](auto size) { return shape_of<size>(type); });
}

}  // namespace lockstep::cuda
