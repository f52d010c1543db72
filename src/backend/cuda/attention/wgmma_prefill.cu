// Prefill attention through wgmma. A block takes 128 query rows against one KV head, in the order of summation of
// softmax.cuh. Warpgroups 0 and 1 have 64 rows each, and one does its softmax while the other has the tensor cores.
// Warpgroup 2 fills a ring with pieces of K and V: one thread with TMA, or all of it to dequantise an 8-bit cache.
#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/runtime/wgmma.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kGroupThreads = 128;

template <int kSize>
using WgmmaTile = AttentionTile<kSize, prefill_tile_columns(kSize), prefill_tile_columns(kSize)>;

template <int kSize>
constexpr int kRing = kSize < 512 ? 5 : 3;

// Pieces of key and value tiles pass through the ring.
template <int kSize>
struct WgmmaShared {
  uint8_t ring[kRing<kSize>][WgmmaTile<kSize>::Piece::kBytes];
  uint8_t queries[kWgmmaTileRows * kSize * 2];
  uint64_t full[kRing<kSize>];
  uint64_t empty[kRing<kSize>];
};

template <int kSize>
__device__ void fetch_tiles(const WgmmaTile<kSize>& tile, WgmmaShared<kSize>& shared) {
  constexpr int kBlockPieces = WgmmaTile<kSize>::kBlockPieces;
  const int thread = threadIdx.x % kGroupThreads;
  const bool is_8_bit = tile.args.kv_type == KvType::k8Bit;
  if (!is_8_bit && thread > 0) return;
#pragma unroll 1
  for (int index = 0; index < kBlockPieces * tile.blocks(); ++index) {
    const auto piece = tile.piece_of(tile.key_tile_of(index / kBlockPieces), index % kBlockPieces);
    const int slot = index % kRing<kSize>;
    const uint32_t full = shared_address(&shared.full[slot]);
    barrier_wait(shared_address(&shared.empty[slot]), (index / kRing<kSize> + 1) % 2);
    if (is_8_bit) {
      piece.template widen<kGroupThreads, 4>(shared.ring[slot], thread);
      fence_async_proxy();
      barrier_arrive(full);
    } else {
      barrier_expect(full, sizeof(shared.ring[slot]));
      bulk_load(shared_address(shared.ring[slot]), piece.in_16_bits(), sizeof(shared.ring[slot]), full);
    }
  }
}

template <int kSize>
class AttentionGroup {
 public:
  using Sums = typename WgmmaTile<kSize>::Sums;
  static constexpr int kColumns = prefill_tile_columns(kSize);

  __device__ AttentionGroup(const WgmmaTile<kSize>& tile, WgmmaShared<kSize>& shared, int group)
      : tile_(tile), shared_(shared), group_(group) {}

  __device__ void run() {
    tile_.request_queries(shared_.queries, kWgmmaTileRows);
    commit_async_copies();
    wait_for_async_copies();
    fence_async_proxy();
    sync_threads(1 + group_, kGroupThreads);
    Sums sums;
    tile_.walk_kv_splits(sums, [&](int key) { add_block(key, sums); });
    sync_threads(1 + group_, kGroupThreads);
    tile_.write_through(sums, shared_.queries, kWgmmaTileRows);
  }

 private:
  __device__ uint32_t wait_for_tile() const {
    barrier_wait(shared_address(&shared_.full[slot_]), parity_);
    return shared_address(shared_.ring[slot_]);
  }

  __device__ void finish_tile() {
    wgmma_commit();
    wgmma_wait();
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&shared_.empty[slot_]));
    if (++slot_ == kRing<kSize>) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  __device__ void add_block(int key, Sums& sums) {
    float scores[8][4] = {};
    auto& flat_scores = reinterpret_cast<float(&)[32]>(scores);
#pragma unroll
    for (int part = 0; part < WgmmaTile<kSize>::kKeyPieces; ++part) {
      const uint64_t queries = swizzled_tile_descriptor(shared_address(shared_.queries) + group_ * 64 * 128 +
                                                        part * kWgmmaTileRows * kColumns * 2);
      const uint64_t keys = swizzled_tile_descriptor(wait_for_tile());
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        wgmma(flat_scores, queries + step / 4 * (kWgmmaTileRows * 8) + step % 4 * 2,
              keys + step / 4 * (kPanelBytes / 16) + step % 4 * 2, part + step);
      }
      finish_tile();
      pin(flat_scores);
    }

    tile_.mask(key, scores);
    uint32_t weights[4][4];
    sums.weigh(scores, tile_.score_scale(), weights);

    auto& weighted = reinterpret_cast<float(&)[kColumns / 2]>(sums.weighted);
    const uint64_t values = swizzled_tile_descriptor(wait_for_tile(), kPanelBytes);
    pin(weighted);
#pragma unroll
    for (auto& fragment : weights) pin(fragment);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma_transposed(weighted, weights[step], values + step * (16 * 128 / 16), 1);
    finish_tile();
    pin(weighted);
  }

  const WgmmaTile<kSize>& tile_;
  WgmmaShared<kSize>& shared_;
  const int group_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

template <int kSize>
__global__ void __launch_bounds__(3 * kGroupThreads, 1) wgmma_prefill(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(1024) uint8_t bytes[];
  auto& shared = *reinterpret_cast<WgmmaShared<kSize>*>(bytes);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (threadIdx.x < kRing<kSize>) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), args.kv_type == KvType::k8Bit ? kGroupThreads : 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 2 * kGroupThreads / 32);
    fence_async_proxy();
  }
  __syncthreads();
  wait_then_allow_next(args.stamp);
  if (warp >= 2 * kGroupThreads / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    fetch_tiles(WgmmaTile<kSize>(args, 0), shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const WgmmaTile<kSize> tile(args, 16 * warp);
    AttentionGroup<kSize>(tile, shared, warp / 4).run();
  }
}

template <int kSize>
KernelShape<AttentionArgs> shape_of() {
  return {{wgmma_prefill<kSize>, kTma | kWgmma}, 3 * kGroupThreads, sizeof(WgmmaShared<kSize>)};
}

}  // namespace

KernelShape<AttentionArgs> wgmma_prefill_kernel(int head_size) {
  return for_head_size(head_size, [](auto size) { return shape_of<size>(); });
}

}  // namespace lockstep::cuda
