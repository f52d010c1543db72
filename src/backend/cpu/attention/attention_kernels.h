#pragma once

#include <cmath>

#include "backend/cpu/simd/row_kernels.h"

namespace lockstep::cpu {

// Both GEMMs of attention are exact sums of 16-bit integers: twice the rate of floats, and free of any order.
template <class Simd>
struct AttentionKernels {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;
  using Ints = typename L::Ints;
  using Words = typename L::Words;
  using Rounder = typename RowKernels<Simd>::Rounder;

  // No sum reaches 2^31. A key is at most kLargestCode long and a query twice that, which bounds their dot product;
  // a KV split's weights add up to at most kWeightsPerCode times kLargestCode, and values are smaller by that factor.
  static constexpr float kLargestCode = 32700;
  static constexpr float kWeightsPerCode = 8;
  static constexpr float kLargestValue = 8191;
  static constexpr int64_t kPagePairs = kPageTokens / 2;

  static float encode_head(const float* values, int64_t size, HeadCoding coding, int16_t* out) {
    Ints largest{};
    for (int64_t i = 0; i < size; i += L::kCount) largest = L::kLarger(largest, L::magnitude_bits(L::load(values + i)));
    float limit = L::largest_magnitude(largest);
    float code = coding == HeadCoding::kByte ? 127 : kLargestValue;
    if (coding != HeadCoding::kValue && coding != HeadCoding::kByte) {
      if (coding == HeadCoding::kKeyAndValue) limit *= kLargestCode / kLargestValue;
      const float length = __builtin_sqrtf(RowKernels<Simd>::dot(values, values, size));
      limit = L::kLarger(limit, coding == HeadCoding::kQuery ? length / 2 : length);
      code = kLargestCode;
    }
    return round_to_shorts(values, size, Rounder(limit, code), out);
  }

  static float round_to_shorts(const float* values, int64_t count, const Rounder& rounder, int16_t* out) {
    for (int64_t i = 0; i < count; i += L::kCount) Simd::narrow_to_shorts(rounder.codes(L::load(values + i)), out + i);
    return rounder.scale;
  }

  // out[row][column] = scales[row] * the sum over pairs of codes[row] * the panel's column.
  struct PanelGemm {
    std::array<const uint8_t*, kSplitPages + 1> pieces;  // of the panel, then what to prefetch
    int64_t piece_pairs;
    int64_t pairs;
    const int16_t* codes;  // [rows, kCodeStride]
    const float* scales;
    float* out;
    int64_t out_stride;
  };

  template <bool kIs8Bit, int kRows>
  static void multiply_tile(const PanelGemm& work, int64_t row, int64_t column) {
    constexpr int64_t kPairBytes = kIs8Bit ? 2 : 4;
    constexpr int64_t kStripe = kPairBytes * kPanelRows;
    std::array<Words, 2 * kRows> sums{};
    const int16_t* codes = work.codes + row * kCodeStride;
    for (int64_t piece = 0, left = work.pairs; left > 0; ++piece, left -= work.piece_pairs) {
      const uint8_t* stripe = work.pieces[piece] + column * kPairBytes;
      const uint8_t* next = work.pieces[piece + 1] + column * kPairBytes;
      for (int64_t pairs = L::least(left, work.piece_pairs); pairs > 0; --pairs) {
        __builtin_prefetch(next, 0, 2);
        if constexpr (2 * L::kCount * kPairBytes > kCacheLine) __builtin_prefetch(next + kCacheLine, 0, 2);
        std::array<Words, 2> stored;
        LOCKSTEP_UNROLL
        for (int v = 0; v < 2; ++v) {
          const uint8_t* from = stripe + v * L::kCount * kPairBytes;
          stored[v] = kIs8Bit ? Simd::widen_byte_pairs(from) : L::template load<Words>(from);
        }
        LOCKSTEP_UNROLL
        for (int i = 0; i < 2 * kRows; ++i) {
          sums[i] = Simd::add_pair_products(sums[i], stored[i % 2], L::splat_word(codes + i / 2 * kCodeStride));
        }
        codes += 2, stripe += kStripe, next += kStripe;
      }
    }
    float* out = work.out + row * work.out_stride + column;
    const float* scales = work.scales + row;
    const int64_t stride = work.out_stride;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      L::store(out + i / 2 * stride + i % 2 * L::kCount, L::to_floats(Ints(sums[i])) * scales[i / 2]);
    }
  }

  template <bool kIs8Bit, int kRows = Simd::kPairRows>
  static void multiply(const PanelGemm& work, int64_t rows, int64_t row = 0) {
    for (; row + kRows <= rows; row += kRows) {
      for (int64_t column = 0; column < kPanelRows; column += 2 * L::kCount) {
        multiply_tile<kIs8Bit, kRows>(work, row, column);
      }
    }
    if constexpr (kRows > 1) multiply<kIs8Bit, (kRows > 4 ? 4 : kRows / 2)>(work, rows, row);
  }

  // The scales of a KV split's keys and values, gathered from its pages.
  struct Scales {
    std::array<float, kSplitKeys> keys;
    std::array<float, kSplitKeys> values;
  };

  // Turns `count` scores into the codes of their weights, zero outside `visible`, and returns the codes' scale.
  // `summary` gets the highest score and the sum of the weights.
  static float weigh(const Scales& scales, float* scores, const float* terms, const KeyRange visible, int64_t count,
                     int16_t* codes, float* summary) {
    const auto masked = [visible](int64_t key, Floats seen, float unseen) {
      if (key >= visible.first && key + L::kCount <= visible.end) return seen;
      const Floats early = L::indices() < static_cast<int32_t>(visible.end - key) ? seen : L::splat(unseen);
      return L::indices() < static_cast<int32_t>(visible.first - key) ? L::splat(unseen) : early;
    };
    Floats highest = L::splat(-FLT_MAX);
    for (int64_t key = 0; key < count; key += L::kCount) {
      Floats score = L::load(scores + key) * L::load(&scales.keys[key]);
      if (terms != nullptr) score += L::load(terms + key);
      score = masked(key, score, -INFINITY);
      highest = L::kLarger(highest, score);
      L::store(scores + key, score);
    }
    const float best = L::reduce(highest, L::kLarger);
    typename L::Logical sums{};
    typename L::Logical scaled_sums{};
    Ints largest{};
    for (int64_t first = 0; first < count; first += kLogicalLanes) {
      LOCKSTEP_UNROLL
      for (int64_t part = 0; part < L::kPerLogical; ++part) {
        const int64_t key = first + part * L::kCount;
        const Floats weight = L::exp_negative(best - L::load(scores + key));
        const Floats scaled = masked(key, weight * L::load(&scales.values[key]), 0);
        sums[part] += weight;
        scaled_sums[part] += scaled;
        largest = L::kLarger(largest, L::magnitude_bits(scaled));
        L::store(scores + key, scaled);
      }
    }
    summary[0] = best;
    summary[1] = L::total(sums);
    const float limit = L::kLarger(L::largest_magnitude(largest), L::total(scaled_sums) / kWeightsPerCode);
    return round_to_shorts(scores, count, Rounder(limit, kLargestCode), codes);
  }

  // Writes [rows, kSplitKeys] scores that lack their keys' scales.
  template <bool kIs8Bit>
  static void multiply_keys(const SplitWork& work, int64_t first_row, int64_t rows, int64_t key_panels, float* scores) {
    constexpr int64_t kPagePanels = kPageTokens / kPanelRows;
    const HeadLayout layout{work.layout.size, kIs8Bit};
    const auto key_panel = [&](int64_t panel) {
      if (panel == key_panels) return work.pages[0] + layout.value_panel_at(0);
      return work.pages[panel / kPagePanels] + layout.key_panel_at(panel % kPagePanels);
    };
    for (int64_t panel = 0; panel < key_panels; ++panel) {
      multiply<kIs8Bit>({{key_panel(panel), key_panel(panel + 1)},
                         layout.size / 2,
                         layout.size / 2,
                         work.queries + first_row * kCodeStride,
                         work.query_scales + first_row,
                         &scores[panel * kPanelRows],
                         kSplitKeys},
                        rows);
    }
  }

  template <bool kIs8Bit>
  static void attend_rows(const SplitWork& work, const Scales& scales, int64_t first_row, int64_t rows) {
    const HeadLayout layout{work.layout.size, kIs8Bit};
    const int64_t keys = work.visible[first_row + rows - 1].end;
    const int64_t key_panels = (keys + kPanelRows - 1) / kPanelRows;
    float* partials = work.partials + first_row * layout.partial_floats();
    alignas(kCacheLine) std::array<float, Simd::kPairRows * kSplitKeys> scores;
    alignas(kCacheLine) std::array<int16_t, Simd::kPairRows * kCodeStride> weights;
    std::array<float, Simd::kPairRows> weight_scales;

    multiply_keys<kIs8Bit>(work, first_row, rows, key_panels, scores.data());
    for (int64_t row = 0; row < rows; ++row) {
      const float* terms = work.score_terms == nullptr ? nullptr : work.score_terms + (first_row + row) * kSplitKeys;
      weight_scales[row] =
          weigh(scales, &scores[row * kSplitKeys], terms, work.visible[first_row + row], key_panels * kPanelRows,
                &weights[row * kCodeStride], partials + row * layout.partial_floats() + layout.size);
    }
    const int64_t pages = (keys + kPageTokens - 1) / kPageTokens;
    const int64_t value_panels = layout.size / kPanelRows;
    for (int64_t panel = 0; panel < value_panels; ++panel) {
      PanelGemm gemm{{},
                     kPagePairs,
                     (keys + 1) / 2,
                     weights.data(),
                     weight_scales.data(),
                     partials + panel * kPanelRows,
                     layout.partial_floats()};
      for (int64_t page = 0; page < pages; ++page) gemm.pieces[page] = work.pages[page] + layout.value_panel_at(panel);
      gemm.pieces[pages] = panel + 1 < value_panels ? work.pages[0] + layout.value_panel_at(panel + 1) : work.following;
      multiply<kIs8Bit>(gemm, rows);
    }
  }

  static void attend_split(const SplitWork& work) {
    alignas(kCacheLine) Scales scales;
    for (int64_t key = 0; key < work.visible[work.rows - 1].end; key += kPageTokens) {
      const uint8_t* page = work.pages[key / kPageTokens];
      memcpy(&scales.keys[key], page + work.layout.key_scales_at(), kPageTokens * sizeof(float));
      memcpy(&scales.values[key], page + work.layout.value_scales_at(), kPageTokens * sizeof(float));
    }
    for (int64_t row = 0; row < work.rows; row += Simd::kPairRows) {
      const int64_t rows = L::least(Simd::kPairRows, work.rows - row);
      work.layout.is_8_bit ? attend_rows<true>(work, scales, row, rows) : attend_rows<false>(work, scales, row, rows);
    }
  }

  static void score_split(const SplitWork& work, float* scores) {
    const int64_t key_panels = (work.visible[work.rows - 1].end + kPanelRows - 1) / kPanelRows;
    multiply_keys<false>(work, 0, work.rows, key_panels, scores);
    for (int64_t row = 0; row < work.rows; ++row, scores += kSplitKeys) {
      for (int64_t key = 0; key < key_panels * kPanelRows; key += L::kCount) {
        const uint8_t* scales = work.pages[key / kPageTokens] + work.layout.key_scales_at();
        L::store(scores + key, L::load(scores + key) * L::load(scales + key % kPageTokens * sizeof(float)));
      }
    }
  }

  static void merge_partial(const float* partial, int64_t size, float* merged) {
    const float best = L::kLarger(merged[size], partial[size]);
    const Floats keep = L::exp_negative(L::splat(best - merged[size]));
    const Floats take = L::exp_negative(L::splat(best - partial[size]));
    for (int64_t i = 0; i < size; i += L::kCount) {
      L::store(merged + i, Simd::fma(L::load(partial + i), take, L::load(merged + i) * keep));
    }
    merged[size] = best;
    merged[size + 1] = merged[size + 1] * keep[0] + partial[size + 1] * take[0];
  }
};

}  // namespace lockstep::cpu
