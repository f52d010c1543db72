// What every attention kernel does with its tile of query rows, apart from the two products.
#pragma once

#include "backend/cuda/kernels/attention_inputs.cuh"
#include "backend/cuda/kernels/attention_sums.cuh"

namespace lockstep::cuda {

// Some columns of a key or value tile, which go to shared memory together.
template <int kSize, int kColumns>
struct TilePiece {
  static constexpr int kBytes = kPageTokens * kColumns * 2;

  __device__ const uint8_t* in_16_bits() const { return tile + first_column * (kPageTokens * 2); }

  // Turns a piece of the 8-bit cache into BF16.
  __device__ void widen(uint8_t* to, int thread, int threads) const {
    const auto* all_codes = reinterpret_cast<const uint2*>(tile + first_column * kPageTokens);
    const auto* steps = reinterpret_cast<const float*>(tile + kPageTokens * kSize);
#pragma unroll 4
    for (int unit = thread; unit < kBytes / 16; unit += threads) {
      const uint2 codes = __ldcg(all_codes + unit);
      const float step = __ldcg(steps + unit / 8 % kPageTokens);
      const auto pair = [step](uint32_t bytes) {
        return pack_bf16(static_cast<int8_t>(bytes) * step, static_cast<int8_t>(bytes >> 8) * step);
      };
      reinterpret_cast<uint4*>(to)[unit] = {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
    }
  }

  const uint8_t* tile;
  int first_column;
};

// A block's item, as one warp sees it: 16 rows from `first_row`. The block takes kColumns of the values, and kSharers
// warps divide each piece of them.
template <int kSize, int kColumns, int kPieceColumns, int kSharers = 1>
class AttentionTile {
 public:
  using Piece = TilePiece<kSize, kPieceColumns>;
  // A block of keys comes as the pieces of its key tile, then those of its value tile.
  static constexpr int kKeyPieces = kSize / kPieceColumns;
  static constexpr int kValuePieces = kColumns / kPieceColumns;
  static constexpr int kBlockPieces = kKeyPieces + kValuePieces;
  static constexpr int kPieceFragments = kPieceColumns / 8 / kSharers;
  static constexpr int kFragments = kValuePieces * kPieceFragments;
  using Sums = AttentionSums<kFragments>;

  __device__ AttentionTile(const AttentionArgs& args, int first_row, int sharer = 0)
      : args(args),
        item(args.items[blockIdx.x / kColumnBlocks / args.shape.kv_heads]),
        kv_head(blockIdx.x / kColumnBlocks % args.shape.kv_heads),
        group(args.shape.heads / args.shape.kv_heads),
        first_row(first_row),
        column_in_piece(sharer * kPieceFragments * 8) {}

  __device__ int live_rows() const { return item.tokens * group; }
  __device__ int head_of(int row) const { return kv_head * group + row % group; }
  __device__ int blocks() const { return ceil_div(item.end_key - item.first_key, kPageTokens); }
  __device__ const uint8_t* key_tile_of(int block) const {
    return key_tile(args, item.home, item.first_key + block * kPageTokens, kv_head);
  }
  __device__ Piece piece_of(const uint8_t* keys, int part) const {
    if (part < kKeyPieces) return {keys, part * kPieceColumns};
    return {keys + kv_tile_bytes(kSize, args.kv_type), block_column() + (part - kKeyPieces) * kPieceColumns};
  }

  __device__ void request_queries(uint8_t* to, int tile_rows, int first, int rows, int thread, int threads) const {
    for (int i = thread; i < rows * kSize / 8; i += threads) {
      const int row = first + i / (kSize / 8);
      const int unit = i % (kSize / 8);
      async_copy(shared_address(to) + tile_offset(tile_rows, row, unit),
                 args.queries + offset_of(min(row, live_rows() - 1)) + 8 * unit, row < live_rows());
    }
  }

  // `add_block(key)` adds 64 keys to `sums`.
  template <class AddBlock>
  __device__ void walk_segments(Sums& sums, AddBlock add_block) const {
    float4 weighted_totals[kFragments];
    AttentionTotals<kFragments, (kColumns > 256 || kFragments > 16)> totals(weighted_totals);
#pragma unroll 1
    for (int key = item.first_key;;) {
      const bool first = key == item.first_key;
      sums.clear();
#pragma unroll 1
      for (const int end = min(segment_end(key, args.shape.window), item.end_key); key < end; key += kPageTokens) {
        add_block(key);
      }
      sums.end_segment();
      if (!first) totals.fold_into(sums);
      if (key >= item.end_key) return;
      totals.keep(sums);
    }
  }

  __device__ void scale_and_mask(int key, float (&scores)[8][4]) const {
    const float scale = args.shape.score_scale * kLog2E;
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i / 4][i % 4] *= scale;
    const uint32_t reach = args.shape.window > 0 ? args.shape.window : INT32_MAX;
    if (key + kPageTokens - 1 <= item.position && item.position + item.tokens - key <= reach) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int last = item.position + (first_row + lane_ / 4 + 8 * half) / group - key - lane_ % 4 * 2;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        // A later key wraps round to a great distance.
        if (static_cast<uint32_t>(last - (i / 2 * 8 + i % 2)) >= reach) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  __device__ void write(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_ / 4 + 8 * half;
      if (row >= live_rows()) continue;
      if (item.parts == 1) {
        write_result(sums, row, half);
      } else {
        write_partial(sums, row, half);
      }
    }
  }

  const AttentionArgs& args;
  const AttentionItem item;
  const int kv_head;
  const int group;
  const int first_row;
  const int column_in_piece;

 private:
  static constexpr int kColumnBlocks = kSize / kColumns;

  __device__ static int block_column() { return blockIdx.x % kColumnBlocks * kColumns; }
  __device__ int lane_column() const { return block_column() + column_in_piece + lane_ % 4 * 2; }
  // How many pairs of columns a fragment lies after the first.
  __device__ static constexpr int pair_of(int fragment) {
    return fragment / kPieceFragments * (kPieceColumns / 2) + fragment % kPieceFragments * 4;
  }
  __device__ int64_t offset_of(int row) const {
    return int64_t{item.first_row + row / group} * args.out_stride + head_of(row) * kSize;
  }

  __device__ void write_result(const Sums& sums, int row, int half) const {
    const int column = lane_column();
    const Bf16* gate = ProjectedRow(args, item.first_row + row / group).gate(head_of(row)) + column;
    // All loads come before the first store, which might otherwise alias them.
    uint32_t pairs[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f)
      pairs[f] = args.shape.gated ? reinterpret_cast<const uint32_t*>(gate)[pair_of(f)] : 0;
    auto* out = reinterpret_cast<uint32_t*>(args.out + offset_of(row) + column);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      out[pair_of(f)] = finish_pair({sums.weighted[f][2 * half], sums.weighted[f][2 * half + 1]}, sums.weight_sum[half],
                                    args.shape.gated, pairs[f]);
    }
  }

  __device__ void write_partial(const Sums& sums, int row, int half) const {
    auto* pairs = reinterpret_cast<float2*>(partial_row(args, item, kv_head, item.part, row));
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      pairs[lane_column() / 2 + pair_of(f)] = {sums.weighted[f][2 * half], sums.weighted[f][2 * half + 1]};
    }
    if (lane_column() == 0) pairs[kSize / 2] = {sums.largest[half], sums.weight_sum[half]};
  }

  const int lane_ = threadIdx.x % 32;
};

}  // namespace lockstep::cuda
