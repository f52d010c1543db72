// Decode attention through mma.sync, fused with the norms, RoPE and the cache write. A block takes one item and KV
// head: up to 16 query rows, against all their keys or one KV split. It keeps the order of summation of softmax.cuh.
// As the first of two passes it takes fewer keys and no values, and leaves its softmax weights for value_pass.cu.
//
// Warps 4-7 fetch 64-column pieces of K and V into a ring. Warps 0-3 each score 16 of a block's 64 keys, swap scores
// through shared memory, and each weigh a quarter of the value columns. Neither cut divides a dot product. Latency
// matters most here, so the keys of earlier steps are fetched before the previous kernel has ended.
#include "backend/cuda/attention/handover.cuh"
#include "backend/cuda/attention/records.cuh"
#include "backend/cuda/attention/tile.cuh"
#include "backend/cuda/runtime/named_barriers.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kRoleWarps = 4;
constexpr int kWarps = 2 * kRoleWarps;
constexpr int kScoresBarrier = 1;

template <int kSize>
using DecodeTile = AttentionTile<kSize, kSize, kPanelColumns, kRoleWarps>;

// `heads` serves RoPE at the start, and `scores`, double-buffered, serves the main loop.
template <int kSize>
struct DecodeShared {
  static constexpr int kRing = kSize == 64 ? 8 : kSize < 512 ? 7 : 5;

  uint8_t ring[kRing][kPanelBytes];
  uint8_t queries[kDecodeTileRows * kSize * 2];
  union {
    float heads[kWarps][kSize];
    float4 scores[2][8][32];
  };
  uint64_t full[kRing];
  uint64_t empty[kRing];
};

__device__ inline bool is_first_pass(const AttentionItem& item) { return item.first_record_byte != 0; }

// Whether the ring takes all of the item's pieces at the start. The step's own keys are then written straight into it,
// and need no trip through the cache.
template <int kSize>
__device__ bool patches_ring(const DecodeTile<kSize>& tile) {
  return is_first_pass(tile.item) && tile.args.kv_type == KvType::k16Bit &&
         tile.blocks() * DecodeTile<kSize>::kKeyPieces <= DecodeShared<kSize>::kRing;
}

// Each fetching warp takes every fourth piece.
template <int kSize>
class Fetcher {
 public:
  __device__ Fetcher(const DecodeTile<kSize>& tile, DecodeShared<kSize>& shared, int warp)
      : tile_(tile), shared_(shared), index_(warp) {}

  // Before the wait for the previous kernel: fills the ring with keys of earlier steps.
  __device__ void fetch_early() {
    const bool prefetches = index_ == 0 && tile_.item.prefetches != 0 && lane_ < tile_.blocks();
    fetch_until(min(old_pieces_, kRing));
    if (prefetches) prefetch_to_l2(own_keys_, 2 * kv_tile_bytes(kSize, tile_.args.kv_type));
  }

  // The block's own threads have cached the step's tokens by now.
  __device__ void fetch_rest() {
    fetch_until(tile_.blocks() << block_shift_);
    wait_for_all_async_copies();
  }

 private:
  static constexpr int kRing = DecodeShared<kSize>::kRing;
  static_assert(kRing >= kRoleWarps, "a warp must not wait for a slot's phase after next");

  __device__ int count_old_blocks() const {
    if (patches_ring(tile_)) return tile_.blocks();
    return min(max(tile_.item.run_position - tile_.item.first_key, 0) / kPageTokens, tile_.blocks());
  }

  // Each lane finds one of the next 32 blocks, so that a piece seldom waits for the page table.
  __device__ const uint8_t* find_blocks() const {
    return tile_.key_tile_of(min(found_from_ + lane_, tile_.blocks() - 1));
  }

  __device__ void fetch_until(int end) {
#pragma unroll 1
    for (; index_ < end; index_ += kRoleWarps) {
      const int block = index_ >> block_shift_;
      if (block >= found_from_ + 32) {
        found_from_ += 32;
        own_keys_ = find_blocks();
      }
      const auto* keys =
          reinterpret_cast<const uint8_t*>(__shfl_sync(kFullWarp, reinterpret_cast<uintptr_t>(own_keys_), block));
      const int slot = index_ % kRing;
      barrier_wait(shared_address(&shared_.empty[slot]), (index_ / kRing + 1) % 2);
      fetch(tile_.piece_of(keys, index_ - (block << block_shift_)), shared_.ring[slot],
            shared_address(&shared_.full[slot]), tile_.item.end_key - tile_.item.first_key - block * kPageTokens);
    }
  }

  __device__ void fetch(typename DecodeTile<kSize>::Piece piece, uint8_t* to, uint32_t full, int live_keys) const {
    if (tile_.args.kv_type == KvType::k8Bit) {
      piece.template widen<32, 16>(to, lane_);
    } else if (index_ < old_pieces_) {
      if (lane_ < kFillingLanes) {
        begin_fill(full, kPanelBytes);
        fill_bytes_once(shared_address(to), piece.in_16_bits(), kPanelBytes, full);
        end_fill(full);
      }
      return __syncwarp();
    } else {
      // This piece holds the step's own tokens. TMA would see those writes only after a slow fence, so use cp.async.
      // Zeros stand for the rows after the last key.
#pragma unroll
      for (int at = 0; at < kPanelBytes; at += 16 * 32) {
        async_copy(shared_address(to) + at + 16 * lane_, piece.in_16_bits() + at + 16 * lane_,
                   (at + 16 * lane_) / 128 < live_keys);
      }
    }
    warp_arrives_after_copies(full);
  }

  const DecodeTile<kSize>& tile_;
  DecodeShared<kSize>& shared_;
  int index_;
  const int lane_ = threadIdx.x % 32;
  const int block_shift_ =
      __ffs(DecodeTile<kSize>::kKeyPieces) - (is_first_pass(tile_.item) ? 1 : 0);  // log2 of its pieces
  const int old_pieces_ = count_old_blocks() << block_shift_;
  int found_from_ = 0;
  const uint8_t* own_keys_ = find_blocks();
};

template <int kSize>
class Multiplier {
 public:
  __device__ Multiplier(const DecodeTile<kSize>& tile, DecodeShared<kSize>& shared, int warp)
      : tile_(tile), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (is_first_pass(tile_.item)) return leave_records();
    Sums sums;
    tile_.walk_blocks(sums, [&](int key) {
      score(key);
      BlockWeights block = weigh(key);
      sums.admit(block);
      multiply_values(block.weights, sums);
    });
    auto output = tile_.output();
    output.load_gates();
    tile_.write(sums, output);
  }

 private:
  using Tile = DecodeTile<kSize>;
  using Sums = typename Tile::Sums;

  // Each wait for a piece stalls the MMAs, so pieces are taken two at a time.
  static constexpr int kTaken = kSize > kPanelColumns ? 2 : 1;

  // Calls `use(panels)` and frees their slots. `use` returns the dependency for barrier_arrive_after.
  template <class Use>
  __device__ void take_pieces(Use use) {
    uint32_t panels[kTaken];
    uint32_t empties[kTaken];
#pragma unroll
    for (int i = 0; i < kTaken; ++i) {
      barrier_wait(shared_address(&shared_.full[slot_]), parity_);
      panels[i] = shared_address(shared_.ring[slot_]);
      empties[i] = shared_address(&shared_.empty[slot_]);
      if (++slot_ == DecodeShared<kSize>::kRing) {
        slot_ = 0;
        parity_ ^= 1;
      }
    }
    const uint32_t dependency = use(panels);
#pragma unroll
    for (const uint32_t empty : empties) barrier_arrive_after(dependency, empty);
  }

  __device__ void multiply_keys(float (&scores)[2][4]) {
#pragma unroll
    for (int first = 0; first < Tile::kKeyPieces; first += kTaken) {
      take_pieces([&](const uint32_t(&panels)[kTaken]) {
        uint32_t dependency = 0;
#pragma unroll
        for (int step = 0; step < 4 * kTaken; ++step) {
          uint32_t query[4];
          uint32_t key[4];
          load_matrices(query, shared_address(shared_.queries) + (first + step / 4) * kDecodeTileRows * 128 +
                                   tile_offset(kDecodeTileRows, lane_ % 16, step % 4 * 2 + lane_ / 16));
          load_matrices(key, panels[step / 4] + 16 * warp_ * 128 +
                                 tile_offset(kPageTokens, lane_ / 16 * 8 + lane_ % 8, step % 4 * 2 + lane_ / 8 % 2));
          mma_bf16(scores[0], query, key[0], key[1]);
          mma_bf16(scores[1], query, key[2], key[3]);
          dependency |= key[0];
        }
        return dependency;
      });
    }
  }

  __device__ void multiply_values(const uint32_t (&weights)[4][4], Sums& sums) {
#pragma unroll
    for (int first = 0; first < Tile::kValuePieces; first += kTaken) {
      take_pieces([&](const uint32_t(&panels)[kTaken]) {
        uint32_t dependency = 0;
#pragma unroll
        for (int i = 0; i < 4 * kTaken; ++i) {
          const int step = i / kTaken;
          const int fragment = 2 * (first + i % kTaken);
          uint32_t value[4];
          load_matrices_transposed(value, panels[i % kTaken] + 16 * step * 128 +
                                              tile_offset(kPageTokens, lane_ % 16, 2 * warp_ + lane_ / 16));
          mma_bf16(sums.weighted[fragment], weights[step], value[0], value[1]);
          mma_bf16(sums.weighted[fragment + 1], weights[step], value[2], value[3]);
          dependency |= value[0];
        }
        return dependency;
      });
    }
  }

  // Leaves the scores of all four warps in shared memory.
  __device__ void score(int key) {
    float own[2][4] = {};
    multiply_keys(own);
    tile_.mask(key + 16 * warp_, own);
    auto& exchange = shared_.scores[key / kPageTokens % 2];
#pragma unroll
    for (int j = 0; j < 2; ++j) exchange[2 * warp_ + j][lane_] = {own[j][0], own[j][1], own[j][2], own[j][3]};
    sync_warps(kScoresBarrier, 32 * kRoleWarps);
  }

  __device__ BlockWeights weigh(int key) const {
    float scores[8][4];
#pragma unroll
    for (int j = 0; j < 8; ++j) reinterpret_cast<float4&>(scores[j]) = shared_.scores[key / kPageTokens % 2][j][lane_];
    BlockWeights block;
    block.exponentiate(scores, tile_.score_scale(), tile_.live_rows() > 8);
    block.round(scores);
    return block;
  }

  // Scores two blocks at a time, so that two warps can weigh them side by side.
  __device__ void leave_records() {
    const WeightRecords records(tile_.live_rows());
#pragma unroll 1
    for (int first = 0; first < tile_.blocks(); first += 2) {
      const int count = min(tile_.blocks() - first, 2);
      const int key = tile_.item.first_key + first * kPageTokens;
#pragma unroll 1
      for (int i = 0; i < count; ++i) score(key + i * kPageTokens);
      if (warp_ < count) {
        records.store(weigh(key + warp_ * kPageTokens),
                      records.find(tile_.args, tile_.item, first + warp_, tile_.kv_head));
      }
      sync_warps(kScoresBarrier, 32 * kRoleWarps);
    }
  }

  const Tile& tile_;
  DecodeShared<kSize>& shared_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

// The prologue, one head to a warp at a time: writes to the cache the keys and values of the step's own tokens that
// the tile reads, then rotates its queries into shared memory. Blocks that share such a token write the same bits.
template <int kSize>
class HeadTasks {
 public:
  __device__ explicit HeadTasks(const DecodeTile<kSize>& tile)
      : tile_(tile),
        first_fresh_(max(tile.item.first_key, tile.item.run_position)),
        fresh_heads_(2 * max(tile.item.end_key - first_fresh_, 0)) {}

  // Waits for the previous kernel once the first task is worked out.
  __device__ void run(DecodeShared<kSize>& shared, int warp) const {
    const AttentionArgs& args = tile_.args;
    const int lane = threadIdx.x % 32;
    const int count = fresh_heads_ + tile_.live_rows();
    Rotation<kSize> rotation(args, lane);
    if (warp >= count) wait_then_allow_next(nullptr);
#pragma unroll 1
    for (int index = warp; index < count; index += kWarps) {
      const HeadTask task = task_at(index, shared.queries);
      if (task.norm.weight != nullptr && 32 * lane < kSize) prefetch_line(task.norm.weight + 32 * lane);
      rotation.turn_to(tile_.item.first_row + task.position - tile_.item.position, task.position);
      if (index == warp) {
        // A warp's second head should not cost a second trip to L2.
        const Bf16* next = index + kWarps < count ? task_at(index + kWarps, shared.queries).from : nullptr;
        wait_then_allow_next(args.stamp);
        if (next != nullptr && 64 * lane < kSize) prefetch_line(next + 64 * lane);
      }
      Head<kSize> head(task.from, lane);
      head.normalize(task.norm, lane);
      if (task.is_value) {
        head.make_finite();
      } else {
        rotation.apply(head, shared.heads[warp]);
      }
      head.store(task.to, lane);
      if (index < fresh_heads_ && !task.is_value && patches_ring(tile_)) patch_ring(shared, head, task.position);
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

  __device__ void patch_ring(DecodeShared<kSize>& shared, const Head<kSize>& key, int position) const {
    constexpr int kPieces = DecodeTile<kSize>::kKeyPieces;
    const int first_slot = (position - tile_.item.first_key) / kPageTokens * kPieces;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) barrier_wait(shared_address(&shared.full[first_slot + i]), 0);
    key.store({shared.ring[first_slot], kPageTokens, position % kPageTokens, KvType::k16Bit}, threadIdx.x % 32);
  }

  __device__ HeadTask task_at(int index, uint8_t* queries) const {
    const AttentionArgs& args = tile_.args;
    const AttentionItem& item = tile_.item;
    const int query = index - fresh_heads_;
    const int position = query >= 0 ? item.position + query / tile_.group : first_fresh_ + index / 2;
    const ProjectedRow row(args, item.first_row + position - item.position);
    if (query >= 0) {
      return {row.query(tile_.head_of(query)),
              args.query_norm,
              position,
              false,
              {queries, kDecodeTileRows, query, KvType::k16Bit}};
    }
    const bool is_value = index % 2 == 1;
    return {is_value ? row.value(tile_.kv_head) : row.key(tile_.kv_head), is_value ? args.value_norm : args.key_norm,
            position, is_value, cache_row(args, item.home, position, tile_.kv_head, is_value)};
  }

  const DecodeTile<kSize>& tile_;
  const int first_fresh_;
  const int fresh_heads_;
};

// The bounds leave a thread 128 registers, so that a block fits on an SM beside a fused GEMV.
template <int kSize>
__global__ void __launch_bounds__(32 * kWarps, 2) decode_attention(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) uint8_t bytes[];
  auto& shared = *reinterpret_cast<DecodeShared<kSize>*>(bytes);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const DecodeTile<kSize> tile(args, 0, warp % kRoleWarps);
  if (tile.item.tokens == 0) return;
  static_assert(DecodeShared<kSize>::kRing <= kWarps);
  if (threadIdx.x % 32 == 0 && warp < DecodeShared<kSize>::kRing) {
    barrier_init(shared_address(&shared.full[warp]), 1);
    barrier_init(shared_address(&shared.empty[warp]), kRoleWarps);
    fence_async_proxy();
  }
  __syncthreads();
  Fetcher<kSize> fetcher(tile, shared, warp % kRoleWarps);
  if (warp >= kRoleWarps) fetcher.fetch_early();
  HeadTasks<kSize>(tile).run(shared, warp);
  __syncthreads();
  if (warp < kRoleWarps) {
    Multiplier<kSize>(tile, shared, warp).run();
  } else {
    fetcher.fetch_rest();
    if (tile.item.hands_over != 0) clear_handed_rows(tile, warp - kRoleWarps, kRoleWarps);
  }
}

template <int kSize>
KernelShape<AttentionArgs> shape_of() {
  static_assert(sizeof(DecodeShared<kSize>) <= kMixerSharedBytes);
  return {decode_attention<kSize>, 32 * kWarps, sizeof(DecodeShared<kSize>)};
}

}  // namespace

KernelShape<AttentionArgs> decode_attention_kernel(int head_size) {
  return for_head_size(head_size, [](auto size) { return shape_of<size>(); });
}

}  // namespace lockstep::cuda
