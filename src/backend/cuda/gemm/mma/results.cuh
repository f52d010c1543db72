// How a warp of the mma.sync GEMM finishes and writes its sums, with no shared memory.
#pragma once

#include "backend/cuda/gemm/mma/ring.cuh"
#include "backend/cuda/runtime/arithmetic.cuh"

namespace lockstep::cuda {

// Among four neighbouring lanes, word w of lane t becomes word t of lane w.
__device__ inline void transpose_words(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_high = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t other = __shfl_xor_sync(kFullWarp, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? other : words[low];
      words[low + bit] = is_high ? words[low + bit] : other;
    }
  }
}

// For the end of a row, and for a submatrix that starts at an odd address.
__device__ __noinline__ inline void store_some(Bf16* to, uint4 eight, int count) {
#pragma unroll 1
  for (int i = 0; i < min(count, 8); ++i) {
    const uint32_t pair = i < 2 ? eight.x : i < 4 ? eight.y : i < 6 ? eight.z : eight.w;
    to[i] = static_cast<Bf16>(pair >> 16 * (i % 2));
  }
}

// Sums are [row tile][8 tokens], and lane 4 g + t has weight rows g and g + 8 of tokens 2 t and 2 t + 1.
template <class Tile>
class MmaResults {
 public:
  // `first_row_tile` is the warp's, among those of the item.
  __device__ MmaResults(const MmaArgs& args, const MmaItem& item, int first_row_tile)
      : args_(args), first_row_tile_(item.first_row_tile + first_row_tile), tokens_(item.tokens) {
    const RowTerms* terms = terms_at(args.row_terms, item.place) + lane_ / 4;
#pragma unroll
    for (int half = 0; half < 2 * kRowTiles; ++half) {
      terms_[half] = terms[min(first_row_tile_ + half / 2, args.shape.row_tiles - 1) * kTileRows + half % 2 * 8];
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = 32 * i + lane_;
      rows_[i] = item.row_of(args, token, args.tokens) + item.split * args.tokens;
      scales_[i] = args.token_scales.ready != nullptr ? args.token_scales.ready[item.row_of(args, token, 0)] : 1.0F;
    }
  }

  __device__ void write(const typename Tile::Sums& sums) const {
    if (args_.epilogue == Epilogue::kGated) {
      write_activations<true>(sums);
    } else if (args_.epilogue == Epilogue::kActivation) {
      write_activations<false>(sums);
    } else {
      write_floats(sums);
    }
  }

 private:
  static constexpr int kRowTiles = Tile::kWarpRowTiles;
  static constexpr int kLaneTokens = Tile::kTokens / 32;

  // Of token `offset` from the start of a fragment, which may not reach past a multiple of 32.
  template <class Value>
  __device__ static Value of_token(const Value (&values)[kLaneTokens], int fragment, int offset) {
    return __shfl_sync(kFullWarp, values[fragment / 4], fragment % 4 * 8 + offset);
  }

  // The lane's two results in eight outputs by eight tokens.
  template <bool kGated>
  __device__ uint32_t finish(const typename Tile::Sums& sums, int unit, int fragment, float2 scale) const {
    const auto value = [&](int half, int next) {
      return scale_and_bias(sums[half / 2][fragment][half % 2 * 2 + next], terms_[half], next == 0 ? scale.x : scale.y);
    };
    if constexpr (!kGated) return pack_bf16(value(unit, 0), value(unit, 1));
    return pack_bf16(apply_gate(value(2 * unit, 0), value(2 * unit + 1, 0), args_.gate),
                     apply_gate(value(2 * unit, 1), value(2 * unit + 1, 1), args_.gate));
  }

  // Two transposes leave each lane a unit: eight adjacent outputs of one token.
  template <bool kGated>
  __device__ void write_activations(const typename Tile::Sums& sums) const {
    constexpr int kUnits = kGated ? kRowTiles : 2 * kRowTiles;
    constexpr int kAtOnce = kUnits < 4 ? 4 / kUnits : 1;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(args_.out) | args_.out_stride * sizeof(Bf16)) % 16 == 0;
    const int own_token = lane_ % 4 / kUnits * 8 + lane_ / 4;
    const int own_column = first_row_tile_ * (kGated ? 8 : kTileRows) + lane_ % 4 % kUnits * 8;
#pragma unroll
    for (int fragment = 0; fragment < Tile::kTokens / 8; fragment += kAtOnce) {
      if (8 * fragment >= tokens_) break;
      float2 scales[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        scales[i] = {of_token(scales_, fragment + i, lane_ % 4 * 2),
                     of_token(scales_, fragment + i, lane_ % 4 * 2 + 1)};
      }
      Bf16* row = static_cast<Bf16*>(args_.out) + int64_t{of_token(rows_, fragment, own_token)} * args_.out_stride;
#pragma unroll
      for (int unit = 0; unit < kUnits; unit += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words[i] =
              transposed_matrix(finish<kGated>(sums, unit + i % kUnits, fragment + i / kUnits, scales[i / kUnits]));
        }
        transpose_words(words);
        const uint4 eight = {words[0], words[1], words[2], words[3]};
        const int column = own_column + 8 * unit;
        const int count = 8 * fragment + own_token < tokens_ ? args_.outputs - column : 0;
        if (is_aligned && count >= 8) {
          *reinterpret_cast<uint4*>(row + column) = eight;
        } else if (count > 0) {
          store_some(row + column, eight, count);
        }
        __syncwarp();
      }
    }
  }

  __device__ void write_floats(const typename Tile::Sums& sums) const {
    const bool is_raw = args_.epilogue == Epilogue::kPartials;
    const int column = first_row_tile_ * kTileRows + lane_ / 4;
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 4; ++i) {
      const int offset = lane_ % 4 * 2 + i % 2;
      const float scale = of_token(scales_, i / 2, offset);
      float* out = static_cast<float*>(args_.out) + int64_t{of_token(rows_, i / 2, offset)} * args_.out_stride + column;
      const int count = i / 2 * 8 + offset < tokens_ ? args_.outputs - column : 0;
#pragma unroll
      for (int half = 0; half < 2 * kRowTiles; ++half) {
        const float sum = sums[half / 2][i / 2][half % 2 * 2 + i % 2];
        if (8 * half < count) out[8 * half] = is_raw ? sum : scale_and_bias(sum, terms_[half], scale);
      }
    }
  }

  const MmaArgs& args_;
  const int lane_ = threadIdx.x % 32;
  const int first_row_tile_;
  const int tokens_;
  RowTerms terms_[2 * kRowTiles];
  // Lane l has those of tokens l, l + 32, and so on.
  int rows_[kLaneTokens];
  float scales_[kLaneTokens];
};

}  // namespace lockstep::cuda
