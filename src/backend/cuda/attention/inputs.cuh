// What happens to a token's query, key and value before attention. A warp works on one head.
#pragma once

#include <type_traits>

#include "backend/cuda/attention/arguments.h"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelBytes = kPageTokens * kPanelColumns * 2;

// Calls `choose` with the head size as a constant.
template <class Choose>
KernelShape<AttentionArgs> for_head_size(int head_size, Choose choose) {
  if (head_size == 64) return choose(std::integral_constant<int, 64>());
  if (head_size == 128) return choose(std::integral_constant<int, 128>());
  if (head_size == 256) return choose(std::integral_constant<int, 256>());
  return choose(std::integral_constant<int, 512>());
}

// The byte offset of a row's `unit`-th 16 bytes in a tile of BF16. kv_cache.h draws the layout.
__device__ inline int tile_offset(int tile_rows, uint32_t row, uint32_t unit) {
  return (unit / 8 * tile_rows + row) * 128 + (unit ^ row) % 8 * 16;
}

// The key tile of a head in the block that holds `position`; its value tile follows.
__device__ inline uint8_t* key_tile(const AttentionArgs& args, KeyHome home, int position, int kv_head) {
  const AttentionShape& shape = args.shape;
  const uint32_t block = static_cast<uint32_t>(position) / kPageTokens;
  const int64_t head_bytes = 2 * kv_tile_bytes(shape.head_size, args.kv_type);
  if (shape.window == 0) return args.layer + args.pages[home.entry + block] * args.entry_bytes + kv_head * head_bytes;
  const int staged = static_cast<int>(block) - home.first_staged_block;
  const int place = staged >= 0 ? home.staging_place + staged : block % ring_blocks(shape.window);
  uint8_t* first = staged >= 0 ? args.staging : args.layer + home.entry * args.entry_bytes;
  return first + (place * shape.kv_heads + kv_head) * head_bytes;
}

struct TileRow {
  uint8_t* tile;
  int tile_rows;
  int row;
  KvType type;
};

__device__ inline TileRow cache_row(const AttentionArgs& args, KeyHome home, int position, int kv_head, bool is_value) {
  return {key_tile(args, home, position, kv_head) + (is_value ? kv_tile_bytes(args.shape.head_size, args.kv_type) : 0),
          kPageTokens, position % kPageTokens, args.kv_type};
}

__device__ inline float* partial_row(const AttentionArgs& args, const AttentionItem& item, int kv_head, int part,
                                     int row) {
  const AttentionShape& shape = args.shape;
  const int64_t index = item.first_partial_row + part * item.tokens * (shape.heads / shape.kv_heads) + row;
  return args.partials + (index * shape.kv_heads + kv_head) * partial_row_floats(shape.head_size);
}

// One head in a warp's registers: pairs[i] of lane l is columns 64 i + 2 l and 64 i + 2 l + 1.
template <int kSize>
struct Head {
  static constexpr int kPairs = kSize / 64;
  float2 pairs[kPairs];

  __device__ Head(const Bf16* from, int lane) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t pair = reinterpret_cast<const uint32_t*>(from)[32 * i + lane];
      pairs[i] = {low_bf16(pair), high_bf16(pair)};
    }
  }

  __device__ void normalize(NormArgs norm, int lane) {
    if (norm.weight == nullptr) return;
    float squares = 0;
#pragma unroll
    for (const float2 pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
    const float scale = inverse_rms(warp_sum(squares), kSize, norm.epsilon);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 weight = reinterpret_cast<const float2*>(norm.weight)[32 * i + lane];
      pairs[i] = {pairs[i].x * scale * weight.x, pairs[i].y * scale * weight.y};
    }
  }

  // A masked value is still multiplied, by zero, and 0 * NaN would poison another sequence that reuses the page.
  __device__ void make_finite() {
    constexpr float kLargest = 0x1p120F;
#pragma unroll
    for (float2& pair : pairs) {
      pair = {fmaxf(fminf(pair.x, kLargest), -kLargest), fmaxf(fminf(pair.y, kLargest), -kLargest)};
    }
  }

  __device__ void store(Bf16* to, int lane) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) reinterpret_cast<uint32_t*>(to)[32 * i + lane] = pack_bf16(pairs[i].x, pairs[i].y);
  }

  __device__ void store(const TileRow& to, int lane) const {
    if (to.type == KvType::k16Bit) return store_in_16_bits(to.tile, to.tile_rows, to.row, lane);
    store_in_8_bits(to.tile, to.row, lane);
  }

 private:
  __device__ void store_in_16_bits(uint8_t* tile, int tile_rows, int row, int lane) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      *reinterpret_cast<uint32_t*>(tile + tile_offset(tile_rows, row, 8 * i + lane / 4) + lane % 4 * 4) =
          pack_bf16(pairs[i].x, pairs[i].y);
    }
  }

  __device__ void store_in_8_bits(uint8_t* tile, int row, int lane) const {
    // Compared as integers, a NaN is the largest magnitude, so a key with a NaN gets a NaN scale and stays detectable.
    uint32_t largest = 0;
#pragma unroll
    for (const float2 pair : pairs)
      largest = max(largest, max(__float_as_uint(fabsf(pair.x)), __float_as_uint(fabsf(pair.y))));
    const float step = __uint_as_float(__reduce_max_sync(kFullWarp, largest)) / 127;
    const float steps_per_unit = step > 0 ? 1 / step : 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const char2 codes = {static_cast<signed char>(__float2int_rn(pairs[i].x * steps_per_unit)),
                           static_cast<signed char>(__float2int_rn(pairs[i].y * steps_per_unit))};
      *reinterpret_cast<char2*>(tile + tile_offset(kPageTokens, row, 8 * i + lane / 4) / 2 + lane % 4 * 2) = codes;
    }
    if (lane == 0) reinterpret_cast<float*>(tile + kPageTokens * kSize)[row] = step;
  }
};

// RoPE for one row of the step. Lane l holds the sines and cosines of rotary pairs l, l + 32 and so on.
template <int kSize>
class Rotation {
 public:
  __device__ Rotation(const AttentionArgs& args, int lane)
      : shape_(args.shape), frequencies_(args.frequencies), rope_positions_(args.rope_positions), lane_(lane) {}

  // Prepares for row `row` of the step, whose cache index is `position`.
  __device__ void turn_to(int row, int position) {
    if (row == row_) return;
    row_ = row;
    const int lane = lane_;
#pragma unroll
    for (int i = 0; i < kSize / 64; ++i) {
      const int pair = 32 * i + lane;
      if (pair >= shape_.rotary_size / 2) continue;
      const int axis = pair < shape_.spatial_pairs ? pair % 3 : 0;
      const int turns = rope_positions_ != nullptr ? rope_positions_[3 * row + axis] : position;
      // The angle is an FP32 product, as in transformers. It is reduced in FP64, which keeps long contexts accurate.
      const double half_turns = (static_cast<float>(turns) * frequencies_[pair]) * 0.31830988618379067;
      sincospif(static_cast<float>(half_turns - 2 * rint(half_turns * 0.5)), &sine_[i], &cosine_[i]);
      sine_[i] *= shape_.rotary_scale;
      cosine_[i] *= shape_.rotary_scale;
    }
  }

  // `exchange` is kSize floats of shared memory that belong to the warp.
  __device__ void apply(Head<kSize>& head, float* exchange) const {
    const int pairs = shape_.rotary_size / 2;
#pragma unroll
    for (int i = 0; i < kSize / 64; ++i) reinterpret_cast<float2*>(exchange)[32 * i + lane_] = head.pairs[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize / 64; ++i) {
      const int pair = 32 * i + lane_;
      if (pair >= pairs) continue;
      float& first = exchange[shape_.adjacent_pairs ? 2 * pair : pair];
      float& second = exchange[shape_.adjacent_pairs ? 2 * pair + 1 : pair + pairs];
      const float2 old = {first, second};
      first = old.x * cosine_[i] - old.y * sine_[i];
      second = old.y * cosine_[i] + old.x * sine_[i];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSize / 64; ++i) head.pairs[i] = reinterpret_cast<float2*>(exchange)[32 * i + lane_];
  }

 private:
  const AttentionShape& shape_;
  const float* frequencies_;
  const int32_t* rope_positions_;
  const int lane_;
  int row_ = -1;
  float sine_[kSize / 64] = {};
  float cosine_[kSize / 64] = {};
};

// Where the heads of a projected row begin.
struct ProjectedRow {
  __device__ ProjectedRow(const AttentionArgs& args, int row)
      : shape(args.shape),
        queries(args.projected_queries + int64_t{row} * args.query_stride),
        keys(args.projected_keys + int64_t{row} * args.key_stride) {}
  __device__ const Bf16* query(int head) const { return queries + head * shape.head_size * (shape.gated ? 2 : 1); }
  __device__ const Bf16* gate(int head) const { return query(head) + shape.head_size; }
  __device__ const Bf16* key(int kv_head) const { return keys + kv_head * shape.head_size; }
  __device__ const Bf16* value(int kv_head) const { return key(shape.kv_heads + kv_head); }

  const AttentionShape& shape;
  const Bf16* queries;
  const Bf16* keys;
};

}  // namespace lockstep::cuda
