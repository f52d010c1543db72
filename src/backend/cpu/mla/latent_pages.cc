#include "backend/cpu/mla/latent_pages.h"

#include <emmintrin.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kVectorCodes = 8;
constexpr int64_t kStripeCodes = 2 * kPanelRows;  // a pair of codes for each column of a panel

using FourTokens = std::array<const int16_t*, 4>;

__m128i load(const int16_t* from) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)); }
void store(int16_t* to, __m128i codes) { _mm_storeu_si128(reinterpret_cast<__m128i*>(to), codes); }

// A transposition of pairs of codes, four by four.
void place_keys(const FourTokens& from, HeadLayout layout, int64_t token, uint8_t* page) {
  auto* to = reinterpret_cast<int16_t*>(page + layout.key_panel_at(token / kPanelRows)) + token % kPanelRows * 2;
  for (int64_t i = 0; i < layout.size; i += kVectorCodes, to += 4 * kStripeCodes) {
    const __m128i first_low = _mm_unpacklo_epi32(load(from[0] + i), load(from[1] + i));
    const __m128i first_high = _mm_unpackhi_epi32(load(from[0] + i), load(from[1] + i));
    const __m128i second_low = _mm_unpacklo_epi32(load(from[2] + i), load(from[3] + i));
    const __m128i second_high = _mm_unpackhi_epi32(load(from[2] + i), load(from[3] + i));
    store(to, _mm_unpacklo_epi64(first_low, second_low));
    store(to + kStripeCodes, _mm_unpackhi_epi64(first_low, second_low));
    store(to + 2 * kStripeCodes, _mm_unpacklo_epi64(first_high, second_high));
    store(to + 3 * kStripeCodes, _mm_unpackhi_epi64(first_high, second_high));
  }
}

void place_values(const int16_t* even, const int16_t* odd, HeadLayout layout, int64_t pair, uint8_t* page) {
  for (int64_t panel = 0; panel < layout.size / kPanelRows; ++panel, even += kPanelRows, odd += kPanelRows) {
    auto* to = reinterpret_cast<int16_t*>(page + layout.value_panel_at(panel)) + pair * kStripeCodes;
    for (int64_t i = 0; i < kPanelRows; i += kVectorCodes) {
      const __m128i first = load(even + i);
      const __m128i second = load(odd + i);
      store(to + 2 * i, _mm_unpacklo_epi16(first, second));
      store(to + 2 * i + kVectorCodes, _mm_unpackhi_epi16(first, second));
    }
  }
}

const LatentShape& checked(const LatentShape& shape) {
  const IndexerShape& indexer = shape.indexer;
  const int widest = std::max({shape.latent_size, shape.shared_size, indexer.head_size});
  if (widest > kMaxHeadSize)
    fail("the CPU back end takes latents and keys of up to {} values, not {}", kMaxHeadSize, widest);
  if (indexer.heads > 0 && kPageTokens % indexer.pool_tokens != 0) {
    fail("an indexer's pools of {} tokens do not divide a page of {}", indexer.pool_tokens, kPageTokens);
  }
  return shape;
}

}  // namespace

void CodedPart::write(const Kernels& kernels, float* values, HeadCoding coding, uint8_t* page, int64_t token) const {
  std::fill(values + values_, values + size_, 0.0F);
  reinterpret_cast<float*>(page + scales_at())[token] =
      kernels.encode_head(values, size_, coding, reinterpret_cast<int16_t*>(page + at_) + token * size_);
}

void CodedPart::gather(const uint8_t* const* pages, std::span<const int32_t> positions, bool as_values,
                       uint8_t* split) const {
  const HeadLayout layout{size_};
  for (int64_t first = 0; first < std::ssize(positions); first += 4) {
    FourTokens from;
    std::array<float, 4> scales;
    for (int64_t i = 0; i < 4; ++i) {
      const int32_t position = positions[std::min(first + i, std::ssize(positions) - 1)];
      from[i] = codes(pages[position / kPageTokens], position % kPageTokens);
      scales[i] = scale(pages[position / kPageTokens], position % kPageTokens);
    }
    uint8_t* page = split + first / kPageTokens * layout.bytes();
    const int64_t token = first % kPageTokens;
    place_keys(from, layout, token, page);
    memcpy(page + layout.key_scales_at() + token * sizeof(float), scales.data(), sizeof(scales));
    if (!as_values) continue;
    place_values(from[0], from[1], layout, token / 2, page);
    place_values(from[2], from[3], layout, token / 2 + 1, page);
    memcpy(page + layout.value_scales_at() + token * sizeof(float), scales.data(), sizeof(scales));
  }
}

LatentLayout::LatentLayout(const LatentShape& shape)
    : latents(0, checked(shape).latent_size),
      shared_keys(latents.end(), shape.shared_size),
      index_keys(shared_keys.end(), shape.indexer.head_size),
      index_gates(index_keys.end(), shape.indexer.head_size),
      pool_lanes(shape.indexer.heads == 0
                     ? 0
                     : round_up<int64_t>(kPageTokens / shape.indexer.pool_tokens, kCacheLine / sizeof(float))) {}

}  // namespace lockstep::cpu
