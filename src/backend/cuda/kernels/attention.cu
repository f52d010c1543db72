// Causal attention over the cache, through mma.sync. A block of four warps takes a tile of query rows against one
// key head. In a long tile each warp has 16 rows of its own. A short tile has only 16, so its warps share them: they
// split the scores by key and the weighted values by column, which changes no sum.
#include <algorithm>

#include "backend/cuda/kernels/attention_tile.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

// Pieces of key and value tiles pass through a ring of kRing.
template <int kSize, int kRows, int kPieceColumns, int kRing>
class AttentionBlock {
 public:
  static constexpr bool kShort = kRows == kShortTileRows;
  using Tile = AttentionTile<kSize, kShort ? kSize : long_tile_columns(kSize), kPieceColumns, kShort ? kWarps : 1>;
  static constexpr int kPieceBytes = Tile::Piece::kBytes;
  static constexpr int kQueryBytes = kRows * kSize * 2;
  // Holds a block's scores, and before them a head for each warp.
  static constexpr int kExchangeBytes = kShort ? std::max(kRows * kPageTokens, kWarps* kSize) * 4 : 0;
  static constexpr int kSharedBytes = kRing * kPieceBytes + kQueryBytes + kExchangeBytes;

  __device__ AttentionBlock(const AttentionArgs& args, uint8_t* shared)
      : args_(args), shared_(shared), tile_(args, kShort ? 0 : 16 * warp_, kShort ? warp_ : 0) {}

  __device__ void run() {
    if (tile_.item.tokens == 0) return;
    if constexpr (kShort) {
      start_short_tile();
    } else {
      start_long_tile();
    }
    Sums sums;
    tile_.walk_segments(sums, [&](int key) { add_block(key, sums); });
    tile_.write(sums);
  }

 private:
  using Sums = typename Tile::Sums;

  __device__ uint8_t* queries() const { return shared_ + kRing * kPieceBytes; }
  __device__ float* exchange() const { return reinterpret_cast<float*>(queries() + kQueryBytes); }

  // A decode step waits for this kernel's latencies, so whatever earlier steps wrote is requested before the wait.
  __device__ void start_short_tile() {
    constexpr int kBlocksAhead = ceil_div(kRing - 1, Tile::kBlockPieces);
    const bool starts_with_old_keys = tile_.item.first_key + kBlocksAhead * kPageTokens <= tile_.item.run_position;
    if (starts_with_old_keys) fill_ring();
    if (threadIdx.x < min(tile_.blocks(), 4)) {
      prefetch_to_l2(tile_.key_tile_of(threadIdx.x), 2 * kv_tile_bytes(kSize, args_.kv_type));
    }
    const float* norm_weight = (warp_ == 0 ? args_.key_norm : warp_ == 1 ? args_.value_norm : args_.query_norm).weight;
    if (norm_weight != nullptr && 32 * lane_ < kSize) prefetch_line(norm_weight + 32 * lane_);
    Rotation<kSize> rotation(args_, tile_.item.position, lane_);
    wait_then_allow_next(args_.stamp);
    for (int line = threadIdx.x; line < tile_.live_rows() * kSize / 64; line += kThreads) {
      const int row = line / (kSize / 64);
      prefetch_line(ProjectedRow(args_, tile_.item.first_row + row / tile_.group).query(tile_.head_of(row)) +
                    line % (kSize / 64) * 64);
    }
    prepare_inputs(rotation);
    __syncthreads();
    if (!starts_with_old_keys) fill_ring();
  }

  __device__ void start_long_tile() {
    wait_then_allow_next(args_.stamp);
    tile_.request_queries(queries(), kRows, 0, kRows, threadIdx.x, kThreads);
    fill_ring();
  }

  // Rotates the tile's queries, and caches the step's tokens among its keys. Tiles that share one write the same bits.
  __device__ void prepare_inputs(Rotation<kSize>& rotation) {
    const int first_fresh = max(tile_.item.first_key, tile_.item.run_position);
    const int fresh = max(tile_.item.end_key - first_fresh, 0);
    float* warp_exchange = exchange() + warp_ * kSize;
#pragma unroll 1
    for (int task = warp_; task < fresh + tile_.live_rows(); task += kWarps) {
      const int row = task - fresh;
      const int position = row < 0 ? first_fresh + task : tile_.item.position + row / tile_.group;
      const int step_row = tile_.item.first_row + position - tile_.item.position;
      rotation.turn_to(args_, position);
      if (row < 0) {
        cache_token(args_, {step_row, position, tile_.item.home}, tile_.kv_head, rotation, warp_exchange, lane_);
      } else {
        rotated(ProjectedRow(args_, step_row).query(tile_.head_of(row)), args_.query_norm, rotation, warp_exchange,
                lane_)
            .store_in_tile(queries(), kRows, row, lane_);
      }
    }
  }

  __device__ void fill_ring() {
#pragma unroll
    for (int piece = 0; piece < kRing - 1; ++piece) request_piece(piece % Tile::kBlockPieces, piece);
  }

  // Requests the first piece that has not been, which is `part` of its block.
  __device__ void request_piece(int part, int slot) {
    if (part == 0)
      requested_keys_ = ++requested_block_ < tile_.blocks() ? tile_.key_tile_of(requested_block_) : nullptr;
    if (requested_keys_ != nullptr) {
      const auto piece = tile_.piece_of(requested_keys_, part);
      uint8_t* to = shared_ + slot * kPieceBytes;
      if (args_.kv_type == KvType::k16Bit) {
#pragma unroll
        for (int at = 0; at < kPieceBytes; at += 16 * kThreads) {
          async_copy(shared_address(to) + at + 16 * threadIdx.x, piece.in_16_bits() + at + 16 * threadIdx.x);
        }
      } else {
        piece.widen(to, threadIdx.x, kThreads);
      }
    }
    commit_async_copies();
  }

  __device__ uint32_t next_piece(int part) {
    wait_for_async_copies<kRing - 2>();
    __syncthreads();
    request_piece((part + kRing - 1) % Tile::kBlockPieces, slot_);
    slot_ = slot_ == kRing - 1 ? 0 : slot_ + 1;
    return shared_address(shared_) + slot_ * kPieceBytes;
  }

  template <int kCount>
  __device__ void multiply_keys(int first_key, float (&scores)[kCount][4]) {
#pragma unroll
    for (int part = 0; part < Tile::kKeyPieces; ++part) {
      const uint32_t keys = next_piece(part);
      const uint32_t query_piece = shared_address(queries()) + part * kRows * kPieceColumns * 2;
#pragma unroll
      for (int step = 0; step < kPieceColumns / 16; ++step) {
        uint32_t query[4];
        load_matrices(query, query_piece + tile_offset(kRows, tile_.first_row + lane_ % 16, 2 * step + lane_ / 16));
#pragma unroll
        for (int j = 0; j < kCount; j += 2) {
          uint32_t key[4];
          load_matrices(key, keys + (first_key + 8 * j) * 128 +
                                 tile_offset(kPageTokens, lane_ / 16 * 8 + lane_ % 8, 2 * step + lane_ / 8 % 2));
          mma_bf16(scores[j], query, key[0], key[1]);
          mma_bf16(scores[j + 1], query, key[2], key[3]);
        }
      }
    }
  }

  __device__ void multiply_values(uint32_t values, const uint32_t (&weights)[4][4], Sums& sums) {
#pragma unroll
    for (int part = 0; part < Tile::kValuePieces; ++part) {
      if (part > 0) values = next_piece(Tile::kKeyPieces + part);
      float(*weighted)[4] = sums.weighted + part * Tile::kPieceFragments;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int f = 0; f < Tile::kPieceFragments; f += 2) {
          uint32_t value[4];
          load_matrices_transposed(
              value, values + 16 * step * 128 +
                         tile_offset(kPageTokens, lane_ % 16, tile_.column_in_piece / 8 + f + lane_ / 16));
          mma_bf16(weighted[f], weights[step], value[0], value[1]);
          mma_bf16(weighted[f + 1], weights[step], value[2], value[3]);
        }
      }
    }
  }

  __device__ void add_block(int key, Sums& sums) {
    float scores[8][4] = {};
    auto* shared_scores = reinterpret_cast<float4*>(exchange()) + lane_;
    if constexpr (kShort) {
      float own[2][4] = {};
      multiply_keys(16 * warp_, own);
#pragma unroll
      for (int j = 0; j < 2; ++j) shared_scores[32 * (2 * warp_ + j)] = {own[j][0], own[j][1], own[j][2], own[j][3]};
    } else {
      multiply_keys(0, scores);
    }
    const uint32_t values = next_piece(Tile::kKeyPieces);
    if constexpr (kShort) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float4 four = shared_scores[32 * j];
        scores[j][0] = four.x;
        scores[j][1] = four.y;
        scores[j][2] = four.z;
        scores[j][3] = four.w;
      }
    }
    tile_.scale_and_mask(key, scores);
    uint32_t weights[4][4] = {};
    sums.weigh(scores, weights, !kShort || tile_.live_rows() > 8);
    multiply_values(values, weights, sums);
  }

  const AttentionArgs& args_;
  uint8_t* const shared_;
  const int warp_ = threadIdx.x / 32;
  const int lane_ = threadIdx.x % 32;
  const Tile tile_;
  int slot_ = kRing - 1;  // of the piece in use
  int requested_block_ = -1;
  const uint8_t* requested_keys_ = nullptr;
};

template <int kSize, int kRows, int kPieceColumns, int kRing>
__global__ void __launch_bounds__(kThreads, kRows == kShortTileRows && kSize < 512 ? 3 : 2)
    attention(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  AttentionBlock<kSize, kRows, kPieceColumns, kRing>(args, shared).run();
}

template <int kSize>
__global__ void __launch_bounds__(kThreads) attention_inputs(const __grid_constant__ AttentionArgs args) {
  __shared__ __align__(16) float exchange[kWarps][kSize];
  const AttentionToken token = args.tokens[blockIdx.x];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const Rotation<kSize> rotation(args, token.position, lane);
  wait_then_allow_next(args.stamp);
  for (int kv_head = warp; kv_head < args.shape.kv_heads; kv_head += kWarps) {
    cache_token(args, token, kv_head, rotation, exchange[warp], lane);
  }
  if (token.has_query == 0) return;
  for (int head = warp; head < args.shape.heads; head += kWarps) {
    rotated(ProjectedRow(args, token.row).query(head), args.query_norm, rotation, exchange[warp], lane)
        .store(args.queries + int64_t{token.row} * args.out_stride + head * kSize, lane);
  }
}

template <int kSize, int kRows, int kPieceColumns, int kRing>
KernelShape<AttentionArgs> shape_of() {
  constexpr int kSharedBytes = AttentionBlock<kSize, kRows, kPieceColumns, kRing>::kSharedBytes;
  static_assert(kSharedBytes <= (kRows == kShortTileRows ? kMixerSharedBytes : kLeastSharedBytes));
  return {attention<kSize, kRows, kPieceColumns, kRing>, kThreads, kSharedBytes};
}

}  // namespace

KernelShape<AttentionArgs> attention_kernel(int head_size, int tile_rows) {
  const bool is_short = tile_rows == kShortTileRows;
  if (head_size == 64) return is_short ? shape_of<64, kShortTileRows, 64, 4>() : shape_of<64, kLongTileRows, 64, 3>();
  if (head_size == 128)
    return is_short ? shape_of<128, kShortTileRows, 128, 4>() : shape_of<128, kLongTileRows, 128, 3>();
  if (head_size == 256)
    return is_short ? shape_of<256, kShortTileRows, 128, 4>() : shape_of<256, kLongTileRows, 256, 2>();
  return is_short ? shape_of<512, kShortTileRows, 128, 3>() : shape_of<512, kLongTileRows, 128, 2>();
}

KernelShape<AttentionArgs> attention_inputs_kernel(int head_size) {
  return {head_size == 64    ? attention_inputs<64>
          : head_size == 128 ? attention_inputs<128>
          : head_size == 256 ? attention_inputs<256>
                             : attention_inputs<512>,
          kThreads};
}

}  // namespace lockstep::cuda
