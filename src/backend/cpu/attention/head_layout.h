#pragma once

#include <cstdint>

#include "backend/cpu/gemm/layout.h"
#include "backend/step.h"

namespace lockstep::cpu {

// Keys are cut at fixed cache indices into KV splits, each with a softmax of its own, as in FlashDecoding.
inline constexpr int64_t kSplitPages = 4;
inline constexpr int64_t kSplitKeys = kSplitPages * kPageTokens;

inline constexpr int64_t kMaxHeadSize = 1024;
// Between rows of queries or weights. It is fixed so that one register addresses them all.
inline constexpr int64_t kCodeStride = kMaxHeadSize + 32;

// One head's part of a page, as integers: keys in panels of [pair of dimensions][32 tokens][2], values in panels of
// [pair of tokens][32 dimensions][2], then a scale for each key and each value.
struct HeadLayout {
  int64_t size = 0;  // the head's, rounded up to whole panels
  bool is_8_bit = false;

  constexpr int64_t element_bytes() const { return is_8_bit ? 1 : 2; }
  constexpr int64_t key_panel_at(int64_t panel) const { return panel * size * kPanelRows * element_bytes(); }
  constexpr int64_t value_panel_at(int64_t panel) const {
    return (size + panel * kPanelRows) * kPageTokens * element_bytes();
  }
  constexpr int64_t key_scales_at() const { return 2 * size * kPageTokens * element_bytes(); }
  constexpr int64_t value_scales_at() const { return key_scales_at() + int64_t{sizeof(float)} * kPageTokens; }
  constexpr int64_t bytes() const { return value_scales_at() + int64_t{sizeof(float)} * kPageTokens; }

  // A partial result is `size` weighted values, the highest score, and the sum of the weights.
  constexpr int64_t partial_floats() const { return size + kCacheLine / int64_t{sizeof(float)}; }
};

// Puts a token's key and value in their places in one head's part of a page.
template <class Element>
void scatter(const int16_t* key, const int16_t* value, const HeadLayout layout, int64_t token, uint8_t* page) {
  auto* keys = reinterpret_cast<Element*>(page + layout.key_panel_at(token / kPanelRows)) + token % kPanelRows * 2;
  for (int64_t i = 0; i < layout.size; i += 2) {
    keys[i * kPanelRows] = static_cast<Element>(key[i]);
    keys[i * kPanelRows + 1] = static_cast<Element>(key[i + 1]);
  }
  for (int64_t panel = 0; panel < layout.size / kPanelRows; ++panel) {
    auto* values =
        reinterpret_cast<Element*>(page + layout.value_panel_at(panel)) + token / 2 * 2 * kPanelRows + token % 2;
    for (int64_t i = 0; i < kPanelRows; ++i) values[2 * i] = static_cast<Element>(value[panel * kPanelRows + i]);
  }
}

}  // namespace lockstep::cpu
