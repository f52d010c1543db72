// Prefill attention through mma.sync, for GPUs without wgmma. A block takes 64 query rows against one KV head, 16 rows
// to a warp, in the order of summation of softmax.cuh. All threads fetch K and V with cp.async.
#include "backend/cuda/attention/tile.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;

// Pieces of key and value tiles pass through a ring.
template <int kSize>
class PrefillBlock {
 public:
  static constexpr int kPieceColumns = kSize < 512 ? kSize : 128;
  static constexpr int kRing = kSize < 256 ? 3 : 2;
  using Tile = AttentionTile<kSize, prefill_tile_columns(kSize), kPieceColumns>;
  static constexpr int kPieceBytes = Tile::Piece::kBytes;
  static constexpr int kSharedBytes = kRing * kPieceBytes + kMmaTileRows * kSize * 2;

  __device__ PrefillBlock(const AttentionArgs& args, uint8_t* shared)
      : shared_(shared), tile_(args, threadIdx.x / 32 * 16) {}

  __device__ void run() {
    wait_then_allow_next(tile_.args.stamp);
    tile_.request_queries(queries(), kMmaTileRows);
#pragma unroll
    for (int piece = 0; piece < kRing - 1; ++piece) request_piece(piece % Tile::kBlockPieces, piece);
    Sums sums;
    tile_.walk_blocks(sums, [&](int key) { add_block(key, sums); });
    tile_.write_through(sums, queries(), kMmaTileRows);
  }

 private:
  using Sums = typename Tile::Sums;

  __device__ uint8_t* queries() const { return shared_ + kRing * kPieceBytes; }

  // Requests the next piece into `slot`. `part` is its number among the pieces of its KV block.
  __device__ void request_piece(int part, int slot) {
    if (part == 0)
      requested_keys_ = ++requested_block_ < tile_.blocks() ? tile_.key_tile_of(requested_block_) : nullptr;
    if (requested_keys_ != nullptr) {
      const auto piece = tile_.piece_of(requested_keys_, part);
      uint8_t* to = shared_ + slot * kPieceBytes;
      if (tile_.args.kv_type == KvType::k16Bit) {
#pragma unroll
        for (int at = 0; at < kPieceBytes; at += 16 * kThreads) {
          async_copy(shared_address(to) + at + 16 * threadIdx.x, piece.in_16_bits() + at + 16 * threadIdx.x);
        }
      } else {
        piece.template widen<kThreads, 4>(to, threadIdx.x);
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

  __device__ void multiply_keys(float (&scores)[8][4]) {
#pragma unroll
    for (int part = 0; part < Tile::kKeyPieces; ++part) {
      const uint32_t keys = next_piece(part);
      const uint32_t query_piece = shared_address(queries()) + part * kMmaTileRows * kPieceColumns * 2;
#pragma unroll
      for (int step = 0; step < kPieceColumns / 16; ++step) {
        uint32_t query[4];
        load_matrices(query,
                      query_piece + tile_offset(kMmaTileRows, tile_.first_row + lane_ % 16, 2 * step + lane_ / 16));
#pragma unroll
        for (int j = 0; j < 8; j += 2) {
          uint32_t key[4];
          load_matrices(
              key, keys + 8 * j * 128 + tile_offset(kPageTokens, lane_ / 16 * 8 + lane_ % 8, 2 * step + lane_ / 8 % 2));
          mma_bf16(scores[j], query, key[0], key[1]);
          mma_bf16(scores[j + 1], query, key[2], key[3]);
        }
      }
    }
  }

  __device__ void multiply_values(const uint32_t (&weights)[4][4], Sums& sums) {
#pragma unroll
    for (int part = 0; part < Tile::kValuePieces; ++part) {
      const uint32_t values = next_piece(Tile::kKeyPieces + part);
      float(*weighted)[4] = sums.weighted + part * Tile::kPieceFragments;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int f = 0; f < Tile::kPieceFragments; f += 2) {
          uint32_t value[4];
          load_matrices_transposed(value,
                                   values + 16 * step * 128 + tile_offset(kPageTokens, lane_ % 16, f + lane_ / 16));
          mma_bf16(weighted[f], weights[step], value[0], value[1]);
          mma_bf16(weighted[f + 1], weights[step], value[2], value[3]);
        }
      }
    }
  }

  __device__ void add_block(int key, Sums& sums) {
    float scores[8][4] = {};
    multiply_keys(scores);
    tile_.template mask<true>(key, scores);
    BlockWeights block;
    block.exponentiate(scores, tile_.score_scale());
    block.round(scores);
    sums.admit(block);
    multiply_values(block.weights, sums);
  }

  uint8_t* const shared_;
  const int lane_ = threadIdx.x % 32;
  const Tile tile_;
  int slot_ = kRing - 1;  // of the piece in use
  int requested_block_ = -1;
  const uint8_t* requested_keys_ = nullptr;
};

template <int kSize>
__global__ void __launch_bounds__(kThreads, 2) mma_prefill(const __grid_constant__ AttentionArgs args) {
  extern __shared__ __align__(128) uint8_t shared[];
  PrefillBlock<kSize>(args, shared).run();
}

template <int kSize>
KernelShape<AttentionArgs> shape_of() {
  static_assert(PrefillBlock<kSize>::kSharedBytes <= kLeastSharedBytes);
  return {mma_prefill<kSize>, kThreads, PrefillBlock<kSize>::kSharedBytes};
}

}  // namespace

KernelShape<AttentionArgs> mma_prefill_kernel(int head_size) {
  return for_head_size(head_size, [](auto size) { return shape_of<size>(); });
}

}  // namespace lockstep::cuda
