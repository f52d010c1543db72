#pragma once

#include <cmath>

#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/row_kernels.h"

namespace lockstep::cpu {

template <class Simd>
struct AttentionKernels {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;
  using Ints = typename L::Ints;

  // Values in the cache are always finite, so that a later token's value times a weight of zero changes nothing.
  static float encode_head(const float* values, const HeadLayout& layout, uint8_t* out) {
    if (!layout.is_8_bit) {
      const Floats limit = L::splat(65504);
      for (int64_t i = 0; i < layout.size; i += L::kCount) {
        const Floats above = L::kLarger(-limit, L::load(values + i));
        Simd::narrow_to_f16(above < limit ? above : limit, out + 2 * i);
      }
      return 1;
    }
    Ints largest{};
    for (int64_t i = 0; i < layout.size; i += L::kCount) {
      largest = L::kLarger(largest, L::magnitude_bits(L::load(values + i)));
    }
    const typename RowKernels<Simd>::ByteRounder rounder(largest);
    for (int64_t i = 0; i < layout.size; i += L::kCount) {
      Simd::narrow_to_bytes(rounder.codes(L::load(values + i)), out + i);
    }
    return rounder.scale();
  }

  static Floats scales_of(const SegmentWork& work, int64_t plane, int64_t key) {
    return L::load(work.pages[key / kPageTokens] + plane + key % kPageTokens * sizeof(float));
  }

  // Turns `count` scores into weights, zero from `visible` on, and notes their highest score and their sum.
  template <bool kIs8Bit>
  static void weigh(const SegmentWork& work, float* scores, int32_t visible, int64_t count, float* summary) {
    const auto sees = [visible](int64_t key) { return L::indices() < visible - static_cast<int32_t>(key); };
    Floats highest = L::splat(-FLT_MAX);
    for (int64_t key = 0; key < count; key += L::kCount) {
      Floats score = L::load(scores + key);
      if constexpr (kIs8Bit) score *= scales_of(work, work.layout.key_scales_at(), key);
      score = sees(key) ? score : L::splat(-INFINITY);
      highest = L::kLarger(highest, score);
      L::store(scores + key, score);
    }
    const float best = L::fold(highest, L::kLarger);
    typename L::Logical sums{};
    for (int64_t first = 0; first < count; first += kLogicalLanes) {
      LOCKSTEP_UNROLL
      for (int64_t part = 0; part < L::kPerLogical; ++part) {
        const int64_t key = first + part * L::kCount;
        Floats weight = L::exp_negative(best - L::load(scores + key));
        sums[part] += weight;
        if constexpr (kIs8Bit) {
          weight = sees(key) ? weight * scales_of(work, work.layout.value_scales_at(), key) : Floats{};
        }
        L::store(scores + key, weight);
      }
    }
    summary[0] = best;
    summary[1] = L::total(sums);
  }

  template <bool kIs8Bit>
  static void attend_rows(const SegmentWork& work, int64_t first_row, int64_t rows) {
    using Product = FloatProduct<Simd, kIs8Bit ? Element::kInt8 : Element::kF16>;
    constexpr int64_t kPagePanels = kPageTokens / kPanelRows;
    const HeadLayout layout{work.layout.size, kIs8Bit};
    const int64_t keys = work.visible[first_row + rows - 1];
    const int64_t key_panels = (keys + kPanelRows - 1) / kPanelRows;
    float* partials = work.partials + first_row * layout.partial_floats();
    alignas(kCacheLine) std::array<float, Simd::kChainTokens * kSegmentKeys> scores;

    const auto key_panel = [&](int64_t panel) {
      if (panel == key_panels) return work.pages[0] + layout.value_panel_at(0);
      return work.pages[panel / kPagePanels] + layout.key_panel_at(panel % kPagePanels);
    };
    for (int64_t panel = 0; panel < key_panels; ++panel) {
      Product::run({key_panel(panel), key_panel(panel + 1), layout.size, work.queries + first_row * layout.size,
                    layout.size, &scores[panel * kPanelRows], kSegmentKeys, Fold::kReplace},
                   rows);
    }
    for (int64_t row = 0; row < rows; ++row) {
      weigh<kIs8Bit>(work, &scores[row * kSegmentKeys], work.visible[first_row + row], key_panels * kPanelRows,
                     partials + row * layout.partial_floats() + layout.size);
    }
    const int64_t value_panels = layout.size / kPanelRows;
    for (int64_t first = 0; first < keys; first += kPageTokens) {
      const uint8_t* page = work.pages[first / kPageTokens];
      const uint8_t* next_page = first + kPageTokens < keys ? work.pages[first / kPageTokens + 1] : page;
      for (int64_t panel = 0; panel < value_panels; ++panel) {
        const uint8_t* next =
            panel + 1 < value_panels ? page + layout.value_panel_at(panel + 1) : next_page + layout.value_panel_at(0);
        Product::run({page + layout.value_panel_at(panel), next, L::least(kPageTokens, keys - first), &scores[first],
                      kSegmentKeys, partials + panel * kPanelRows, layout.partial_floats(),
                      first == 0 ? Fold::kReplace : Fold::kContinue},
                     rows);
      }
    }
  }

  static void attend_segment(const SegmentWork& work) {
    for (int64_t row = 0; row < work.rows; row += Simd::kChainTokens) {
      const int64_t rows = L::least(Simd::kChainTokens, work.rows - row);
      work.layout.is_8_bit ? attend_rows<true>(work, row, rows) : attend_rows<false>(work, row, rows);
    }
  }
};

}  // namespace lockstep::cpu
