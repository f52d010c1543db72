// What every GQA kernel does with its tile of query rows, apart from the two MMAs: walk the keys, mask, and write.
#pragma once

#include "backend/cuda/attention/inputs.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/runtime/stage_fill.cuh"

namespace lockstep::cuda {

// Dequantises bytes `first` and `first` + 1 of `codes`. Placing a byte in the mantissa of 2^23 is quicker than I2F.
__device__ inline uint32_t widen_pair(uint32_t codes, int first, float step) {
  const auto value = [&](int byte) {
    return (__uint_as_float(__byte_perm(codes ^ 0x80808080, 0x4b000000, 0x7440 + byte)) - (0x1p23F + 128)) * step;
  };
  return pack_bf16(value(first), value(first + 1));
}

__device__ inline uint4 widen_unit(uint2 codes, float step) {
  return {widen_pair(codes.x, 0, step), widen_pair(codes.x, 2, step), widen_pair(codes.y, 0, step),
          widen_pair(codes.y, 2, step)};
}

// Some columns of a key or value tile, which go to shared memory together.
template <int kSize, int kColumns>
struct TilePiece {
  static constexpr int kBytes = kPageTokens * kColumns * 2;

  __device__ const uint8_t* in_16_bits() const { return tile + first_column * (kPageTokens * 2); }

  // Turns a piece of the 8-bit cache into BF16, with kBatch loads in flight for each thread.
  template <int kThreads, int kBatch>
  __device__ void widen(uint8_t* to, int thread) const {
    const auto* all_codes = reinterpret_cast<const uint2*>(tile + first_column * kPageTokens);
    const auto* all_steps = reinterpret_cast<const float*>(tile + kPageTokens * kSize);
#pragma unroll 1
    for (int first = thread; first < kBytes / 16; first += kBatch * kThreads) {
      uint2 codes[kBatch];
      float steps[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        codes[b] = __ldcg(all_codes + first + b * kThreads);
        steps[b] = __ldcg(all_steps + static_cast<uint32_t>(first + b * kThreads) / 8 % kPageTokens);
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        reinterpret_cast<uint4*>(to)[first + b * kThreads] = widen_unit(codes[b], steps[b]);
    }
  }

  const uint8_t* tile;
  int first_column;
};

// One warp's view of its block's item: 16 rows from `first_row`. The block computes kColumns of the value columns. K
// and V arrive in pieces of kPieceColumns, and kSharers warps divide the columns of each piece of V.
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
  __device__ static int block_column() { return blockIdx.x % kColumnBlocks * kColumns; }
  __device__ int blocks() const { return ceil_div(item.end_key - item.first_key, kPageTokens); }
  __device__ const uint8_t* key_tile_of(int block) const {
    return key_tile(args, item.home, item.first_key + block * kPageTokens, kv_head);
  }
  __device__ Piece piece_of(const uint8_t* keys, int part) const {
    if (part < kKeyPieces) return {keys, part * kPieceColumns};
    return {keys + kv_tile_bytes(kSize, args.kv_type), block_column() + (part - kKeyPieces) * kPieceColumns};
  }

  __device__ float score_scale() const { return args.shape.score_scale * kLog2E; }

  // Starts to copy the warp's rows of a prefill tile to shared memory. Rows beyond the last repeat it.
  __device__ void request_queries(uint8_t* to, int tile_rows) const {
    for_each_unit<kSize>(
        args.queries + offset_of(lane_row()), tile_rows,
        [&](const Bf16* unit, int offset, bool /*is_live*/) { async_copy(shared_address(to) + offset, unit); });
  }

  // `add_keys(first, end)` adds the item's keys in one KV split to `sums`.
  template <class AddKeys>
  __device__ void walk_kv_splits(Sums& sums, AddKeys add_keys) const {
    float4 kept[kFragments + 1];
    AttentionTotals<kFragments, (kColumns >= 256)> totals(kept);
#pragma unroll 1
    for (int key = item.first_key;;) {
      const bool first = key == item.first_key;
      const int end = min(item.split_end(key), item.end_key);
      sums.clear();
      add_keys(key, end);
      key = end;
      sums.end_split();
      if (!first) totals.merge_into(sums);
      if (key >= item.end_key) return;
      totals.keep(sums);
    }
  }

  // `add_block(key)` adds 64 keys to `sums`.
  template <class AddBlock>
  __device__ void walk_blocks(Sums& sums, AddBlock add_block) const {
    walk_kv_splits(sums, [&](int first, int end) {
#pragma unroll 1
      for (int key = first; key < end; key += kPageTokens) add_block(key);
    });
  }

  // Applies the causal mask and the window to the scores of the keys from `key` on. Decode has no two-way tiles.
  template <bool kMayBeTwoWay = false, int kCount>
  __device__ void mask(int key, float (&scores)[kCount][4]) const {
    const uint32_t reach = args.shape.window > 0 ? args.shape.window : INT32_MAX;
    if (key + 8 * kCount - 1 <= item.position && item.position + item.tokens - key <= reach) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = item.position + (first_row + lane_ / 4 + 8 * half) / group;
      const int ahead = kMayBeTwoWay && item.two_way != 0 ? max(item.end_key - 1 - own, 0) : 0;
      const int last = own + ahead - key - lane_ % 4 * 2;
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        // Unsigned, so a key after the query wraps round to a large distance and is masked by the same test.
        if (static_cast<uint32_t>(last - (i / 2 * 8 + i % 2)) >= reach + ahead)
          scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  // Where a lane's two rows of results go, and their gates and sinks. A kernel with time to spare finds these early.
  struct Output {
    uint32_t* pairs[2];  // null for a row beyond the last
    const uint32_t* gate_pairs[2];
    uint32_t gates[2][kFragments];
    float sinks[2];

    __device__ void load_gates() {
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        const uint32_t* from = gate_pairs[i / kFragments];
        gates[i / kFragments][i % kFragments] = from != nullptr ? from[pair_of(i % kFragments)] : 0;
      }
    }
  };

  __device__ Output output() const {
    Output output = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_ / 4 + 8 * half;
      if (row >= live_rows()) break;
      output.pairs[half] = reinterpret_cast<uint32_t*>(args.out + offset_of(row) + lane_column());
      output.sinks[half] = sink_of(args.sinks, head_of(row));
      if (args.shape.gated) output.gate_pairs[half] = reinterpret_cast<const uint32_t*>(gate_of(row) + lane_column());
    }
    return output;
  }

  // Stores straight from the accumulators, which is quickest for few rows.
  __device__ void write(const Sums& sums, const Output& output) const {
    if (item.parts > 1) return write_partials(sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (output.pairs[half] == nullptr) break;
      const float weight_sum = with_sink(sums.weight_sum[half], sums.largest[half], output.sinks[half]);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        output.pairs[half][pair_of(f)] = finish_pair({sums.weighted[f][2 * half], sums.weighted[f][2 * half + 1]},
                                                     weight_sum, args.shape.gated, output.gates[half][f]);
      }
    }
  }

  // Stores through the warp's own rows of `tile` in shared memory, so that global loads and stores are whole lines.
  __device__ void write_through(const Sums& sums, uint8_t* tile, int tile_rows) const {
    if (item.parts > 1) return write_partials(sums);
    if (args.shape.gated) {
      const Bf16* gates = gate_of(lane_row()) + block_column();
      for_each_unit<kColumns>(gates, tile_rows, [&](const Bf16* unit, int offset, bool /*is_live*/) {
        async_copy(shared_address(tile) + offset, unit);
      });
      commit_async_copies();
      wait_for_async_copies();
      __syncwarp();
      finish_in_tile<true>(sums, tile, tile_rows);
    } else {
      finish_in_tile<false>(sums, tile, tile_rows);
    }
    __syncwarp();
    for_each_unit<kColumns>(args.out + offset_of(lane_row()) + block_column(), tile_rows,
                            [&](Bf16* unit, int offset, bool is_live) {
                              if (is_live)
                                *reinterpret_cast<uint4*>(unit) = *reinterpret_cast<const uint4*>(tile + offset);
                            });
  }

  const AttentionArgs& args;
  const AttentionItem item;
  const int kv_head;
  const int group;
  const int first_row;
  const int column_in_piece;

 private:
  static constexpr int kColumnBlocks = kSize / kColumns;

  __device__ int lane_column() const { return block_column() + column_in_piece + lane_ % 4 * 2; }
  // How many pairs of columns a fragment lies after the first.
  __device__ static constexpr int pair_of(int fragment) {
    return fragment / kPieceFragments * (kPieceColumns / 2) + fragment % kPieceFragments * 4;
  }
  __device__ int64_t offset_of(int row) const {
    return int64_t{item.first_row + row / group} * args.out_stride + head_of(row) * kSize;
  }

  __device__ const Bf16* gate_of(int row) const {
    return ProjectedRow(args, item.first_row + row / group).gate(head_of(row));
  }
  __device__ int lane_row() const { return min(first_row + lane_ % 16, live_rows() - 1); }

  // Calls visit(pointer, offset in a tile, is_live) for every 16 bytes of the warp's rows. Each lane passes the start
  // of its lane_row().
  template <int kWidth, class Value, class Visit>
  __device__ void for_each_unit(Value* own_row, int tile_rows, Visit visit) const {
    constexpr uint32_t kUnits = kWidth / 8;
#pragma unroll 8
    for (int round = 0; round < 16 * kUnits / 32; ++round) {
      const int row = (32 * round + lane_) / kUnits;
      const int unit = (32 * round + lane_) % kUnits;
      auto* first = reinterpret_cast<Value*>(__shfl_sync(kFullWarp, reinterpret_cast<uintptr_t>(own_row), row));
      visit(first + 8 * unit, tile_offset(tile_rows, first_row + row, unit), first_row + row < live_rows());
    }
  }

  template <bool kGated>
  __device__ void finish_in_tile(const Sums& sums, uint8_t* tile, int tile_rows) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint8_t* row = tile + (first_row + 8 * half) * 128 + lane_ % 4 * 4;
      float weight_sum = sums.weight_sum[half];
      if (args.sinks != nullptr) {
        weight_sum = with_sink(weight_sum, sums.largest[half], args.sinks[head_of(first_row + 8 * half + lane_ / 4)]);
      }
      uint32_t gates[kFragments] = {};
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        if (kGated) gates[f] = *reinterpret_cast<uint32_t*>(row + tile_offset(tile_rows, lane_ / 4, f));
      }
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        *reinterpret_cast<uint32_t*>(row + tile_offset(tile_rows, lane_ / 4, f)) =
            finish_pair({sums.weighted[f][2 * half], sums.weighted[f][2 * half + 1]}, weight_sum, kGated, gates[f]);
      }
    }
  }

  __device__ void write_partials(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_ / 4 + 8 * half;
      if (row < live_rows()) write_partial(sums, row, half);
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
