// Attention for short runs, through mma.sync. A block takes up to 16 query rows against one key head. Four warps split
// the scores by key and the weighted values by column, which changes no sum, and four more fetch the tiles.
// A decode step waits for this kernel's latencies, so it does all that it can before the previous kernel has ended.
#include "backend/cuda/kernels/attention_tile.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRoleWarps = 4;
constexpr int kWarps = 2 * kRoleWarps;
constexpr int kScoresBarrier = 1;
constexpr int kPrefetchedBlocks = 4;

template <int kSize>
using ShortTile = AttentionTile<kSize, kSize, kPanelColumns, kRoleWarps>;

// Panels of key and value tiles pass through the ring.
template <int kSize>
struct ShortShared {
  static constexpr int kRing = kSize == 64 ? 8 : kSize < 512 ? 7 : 5;

  uint8_t ring[kRing][kPanelBytes];
  uint8_t queries[kShortTileRows * kSize * 2];
  union {
    float heads[kWarps][kSize];
    float4 scores[2][8][32];
  };
  uint64_t full[kRing];
  uint64_t empty[kRing];
};

// Each fetching warp takes every fourth piece.
template <int kSize>
class Fetcher {
 public:
  __device__ Fetcher(const ShortTile<kSize>& tile, ShortShared<kSize>& shared, int warp)
      : tile_(tile), shared_(shared), index_(warp) {}

  // As far as the ring and L2 can hold what earlier steps wrote.
  __device__ void fetch_early() {
    if (index_ < min(tile_.blocks(), kPrefetchedBlocks) && lane_ == 0) {
      prefetch_to_l2(tile_.key_tile_of(index_), 2 * kv_tile_bytes(kSize, tile_.args.kv_type));
    }
    fetch_until(min(old_pieces(), kRing));
  }

  // The block's own threads have cached the step's tokens by now.
  __device__ void fetch_rest() {
    const int pieces = tile_.blocks() * kBlockPieces;
    fetch_until(old_pieces());
    if (index_ >= pieces) return;
    __threadfence();
    asm volatile("fence.proxy.async.global;" ::: "memory");
    fetch_until(pieces);
  }

 private:
  static constexpr int kRing = ShortShared<kSize>::kRing;
  static constexpr int kBlockPieces = ShortTile<kSize>::kBlockPieces;
  static_assert(kRing >= kRoleWarps, "a warp must not wait for a slot's phase after next");

  __device__ int old_pieces() const {
    return min(max(tile_.item.run_position - tile_.item.first_key, 0) / kPageTokens, tile_.blocks()) * kBlockPieces;
  }

  __device__ void fetch_until(int end) {
#pragma unroll 1
    for (; index_ < end; index_ += kRoleWarps) {
      const auto piece = tile_.piece_of(tile_.key_tile_of(index_ / kBlockPieces), index_ % kBlockPieces);
      const int slot = index_ % kRing;
      const uint32_t full = shared_address(&shared_.full[slot]);
      barrier_wait(shared_address(&shared_.empty[slot]), (index_ / kRing + 1) % 2);
      if (tile_.args.kv_type == KvType::k8Bit) {
        piece.template widen<32, 16>(shared_.ring[slot], lane_);
        __syncwarp();
        if (lane_ == 0) barrier_arrive(full);
      } else if (lane_ == 0) {
        barrier_expect(full, kPanelBytes);
        bulk_load(shared_address(shared_.ring[slot]), piece.in_16_bits(), kPanelBytes, full);
      }
      __syncwarp();
    }
  }

  const ShortTile<kSize>& tile_;
  ShortShared<kSize>& shared_;
  int index_;
  const int lane_ = threadIdx.x % 32;
};

template <int kSize>
class Multiplier {
 public:
  __device__ Multiplier(const ShortTile<kSize>& tile, ShortShared<kSize>& shared, int warp, bool is_rehearsal)
      : tile_(tile), shared_(shared), warp_(warp), is_rehearsal_(is_rehearsal) {}

  __device__ void run() {
    Sums sums;
    const int end_key = is_rehearsal_ ? tile_.item.first_key + 1 : tile_.item.end_key;
    tile_.walk_segments(end_key, sums, [&](int key) { add_block(key, sums); });
    tile_.write(sums, is_rehearsal_ ? shared_.queries : nullptr);
  }

 private:
  using Tile = ShortTile<kSize>;
  using Sums = typename Tile::Sums;

  // Loads four 16x16 operands of the next piece, and gives its slot back.
  template <class Load>
  __device__ void take_piece(uint32_t (&operands)[4][4], Load load) {
    if (!is_rehearsal_) barrier_wait(shared_address(&shared_.full[slot_]), parity_);
#pragma unroll
    for (int step = 0; step < 4; ++step) load(operands[step], shared_address(shared_.ring[slot_]), step);
    const uint32_t witness = operands[0][0] | operands[1][0] | operands[2][0] | operands[3][0];
    if (!is_rehearsal_) barrier_arrive_after(witness, shared_address(&shared_.empty[slot_]));
    if (++slot_ == ShortShared<kSize>::kRing) {
      slot_ = 0;
      parity_ ^= 1;
    }
  }

  __device__ void multiply_keys(float (&scores)[2][4]) {
#pragma unroll
    for (int part = 0; part < Tile::kKeyPieces; ++part) {
      uint32_t queries[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        load_matrices(queries[step], shared_address(shared_.queries) + part * kShortTileRows * 128 +
                                         tile_offset(kShortTileRows, lane_ % 16, 2 * step + lane_ / 16));
      }
      uint32_t keys[4][4];
      take_piece(keys, [&](uint32_t(&to)[4], uint32_t panel, int step) {
        load_matrices(to, panel + 16 * warp_ * 128 +
                              tile_offset(kPageTokens, lane_ / 16 * 8 + lane_ % 8, 2 * step + lane_ / 8 % 2));
      });
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        mma_bf16(scores[0], queries[step], keys[step][0], keys[step][1]);
        mma_bf16(scores[1], queries[step], keys[step][2], keys[step][3]);
      }
    }
  }

  __device__ void multiply_values(const uint32_t (&weights)[4][4], Sums& sums) {
#pragma unroll
    for (int part = 0; part < Tile::kValuePieces; ++part) {
      uint32_t values[4][4];
      take_piece(values, [&](uint32_t(&to)[4], uint32_t panel, int step) {
        load_matrices_transposed(
            to, panel + 16 * step * 128 + tile_offset(kPageTokens, lane_ % 16, 2 * warp_ + lane_ / 16));
      });
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        mma_bf16(sums.weighted[2 * part], weights[step], values[step][0], values[step][1]);
        mma_bf16(sums.weighted[2 * part + 1], weights[step], values[step][2], values[step][3]);
      }
    }
  }

  __device__ void add_block(int key, Sums& sums) {
    float own[2][4] = {};
    multiply_keys(own);
    tile_.mask(key + 16 * warp_, own);
    auto& exchange = shared_.scores[key / kPageTokens % 2];
#pragma unroll
    for (int j = 0; j < 2; ++j) exchange[2 * warp_ + j][lane_] = {own[j][0], own[j][1], own[j][2], own[j][3]};
    sync_threads(kScoresBarrier, 32 * kRoleWarps);
    float scores[8][4];
#pragma unroll
    for (int j = 0; j < 8; ++j) reinterpret_cast<float4&>(scores[j]) = exchange[j][lane_];
    uint32_t weights[4][4] = {};
    sums.weigh(scores, tile_.score_scale(), weights, tile_.live_rows() > 8);
    multiply_values(weights, sums);
  }

  const Tile& tile_;
  ShortShared<kSize>& shared_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  const bool is_rehearsal_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

// The tile's queries, then a key and a value for each of the step's tokens among its keys. Tiles that share such a
// token write the same bits.
template <int kSize>
class HeadTasks {
 public:
  __device__ explicit HeadTasks(const ShortTile<kSize>& tile)
      : tile_(tile), first_fresh_(max(tile.item.first_key, tile.item.run_position)) {}

  // Waits for the previous kernel once the first task is worked out.
  __device__ void run(ShortShared<kSize>& shared, int warp, bool is_rehearsal) const {
    const AttentionArgs& args = tile_.args;
    const int lane = threadIdx.x % 32;
    const int count = tile_.live_rows() + 2 * max(tile_.item.end_key - first_fresh_, 0);
    Rotation<kSize> rotation(args, lane);
    if (warp >= count && !is_rehearsal) wait_then_allow_next(nullptr);
#pragma unroll 1
    for (int index = warp; index < count; index += kWarps) {
      HeadTask task = task_at(index, shared.queries);
      if (is_rehearsal) task.to = {shared.queries, kShortTileRows, 0, KvType::k16Bit};
      rotation.turn_to(task.position);
      if (index == warp && !is_rehearsal) wait_then_allow_next(args.stamp);
      Head<kSize> head(task.from, lane);
      head.normalize(task.norm, lane);
      if (task.is_value) {
        head.make_finite();
      } else {
        rotation.apply(head, shared.heads[warp]);
      }
      head.store(task.to, lane);
    }
  }

 private:
  struct HeadTask {
    const Bf16* from;
    NormArgs norm;
    int position;
    bool is_value;
    TileRow to;
  };

  __device__ HeadTask task_at(int index, uint8_t* queries) const {
    const AttentionArgs& args = tile_.args;
    const AttentionItem& item = tile_.item;
    const int fresh = index - tile_.live_rows();
    const int position = fresh < 0 ? item.position + index / tile_.group : first_fresh_ + fresh / 2;
    const ProjectedRow row(args, item.first_row + position - item.position);
    if (fresh < 0) {
      return {row.query(tile_.head_of(index)),
              args.query_norm,
              position,
              false,
              {queries, kShortTileRows, index, KvType::k16Bit}};
    }
    const bool is_value = fresh % 2 == 1;
    return {is_value ? row.value(tile_.kv_head) : row.key(tile_.kv_head), is_value ? args.value_norm : args.key_norm,
            position, is_value, cache_row(args, item.home, position, tile_.kv_head, is_value)};
  }

  const ShortTile<kSize>& tile_;
  const int first_fresh_;
};

// With so few registers, a block fits beside a chain.
template <int kSize>
__global__ void __launch_bounds__(32 * kWarps, 2) short_attention(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) uint8_t bytes[];
  auto& shared = *reinterpret_cast<ShortShared<kSize>*>(bytes);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const ShortTile<kSize> tile(args, 0, warp % kRoleWarps);
  if (tile.item.tokens == 0) return;
  if (threadIdx.x < ShortShared<kSize>::kRing) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), kRoleWarps);
    fence_async_proxy();
  }
  __syncthreads();
  Fetcher<kSize> fetcher(tile, shared, warp % kRoleWarps);
  if (warp >= kRoleWarps) fetcher.fetch_early();
    // While weights stream, fetching this code costs more than running it. So a block that starts early first goes
    // through it on whatever its inputs hold, and writes only to shared memory.
#pragma unroll 1
  for (int rehearsals = blockIdx.x < args.rehearsing_blocks ? 1 : 0;; --rehearsals) {
    asm volatile("" : "+r"(rehearsals));  // both rounds must run the same instructions
    const bool is_rehearsal = rehearsals > 0;
    HeadTasks<kSize>(tile).run(shared, warp, is_rehearsal);
    __syncthreads();
    if (warp < kRoleWarps) Multiplier<kSize>(tile, shared, warp, is_rehearsal).run();
    if (!is_rehearsal) break;
    __syncthreads();
  }
  if (warp >= kRoleWarps) fetcher.fetch_rest();
}

template <int kSize>
KernelShape<AttentionArgs> shape_of() {
  static_assert(sizeof(ShortShared<kSize>) <= kMixerSharedBytes);
  return {short_attention<kSize>, 32 * kWarps, sizeof(ShortShared<kSize>)};
}

}  // namespace

KernelShape<AttentionArgs> short_attention_kernel(int head_size) {
  return for_head_size(head_size, [](auto size) { return shape_of<size>(); });
}

}  // namespace lockstep::cuda
