#include "formats/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "formats/blocks.h"
#include "formats/group_fit.h"

namespace lockstep {
namespace {

using Values = std::span<const float>;

// The inverses of the block decoders' helpers. A block starts as zeros.
template <int kRunBytes>
void put_split_nibble(uint8_t* runs, int i, int code) {
  runs[i / (2 * kRunBytes) * kRunBytes + i % kRunBytes] |= (code & 15) << (i / kRunBytes % 2 * 4);
}

void put_k_quant_scales(uint8_t* packed, int group, int scale, int minimum) {
  if (group < 4) {
    packed[group] |= scale;
    packed[group + 4] |= minimum;
  } else {
    packed[group + 4] = (scale & 15) | ((minimum & 15) << 4);
    packed[group - 4] |= (scale >> 4) << 6;
    packed[group] |= (minimum >> 4) << 6;
  }
}

// Returns the value as stored.
float put_f16(uint8_t* at, float value) {
  store_unaligned(at, float_to_f16(value));
  return load_f16(at);
}

int rounded_within(float value, int lowest, int highest) {
  return static_cast<int>(std::lround(std::clamp(value, static_cast<float>(lowest), static_cast<float>(highest))));
}

void encode_q8_0(Values values, uint8_t* block) {
  const float step = std::abs(extreme_of(values)) / 127;
  const float inverse = inverse_or_zero(step);
  put_f16(block, step);
  for (int i = 0; i < Q8_0::kValues; ++i) block[2 + i] = static_cast<uint8_t>(std::lround(values[i] * inverse));
}

// These types are defined by plain rounding between the block's extremes, so every quantiser gives the same bytes.
template <class Block>
void encode_linear(Values values, uint8_t* block) {
  constexpr int kTop = (1 << Block::kBits) - 1;
  constexpr int kZero = Block::kHasOffset ? 0 : (kTop + 1) / 2;
  Grid grid;
  if constexpr (Block::kHasOffset) {
    const auto [least, most] = std::minmax_element(values.begin(), values.end());
    grid = {(*most - *least) / kTop, *least};
    put_f16(block + 2, grid.offset);
  } else {
    grid = {extreme_of(values) / -kZero};
  }
  put_f16(block, grid.step);
  const float inverse = inverse_or_zero(grid.step);
  uint8_t* nibbles = block + Block::kBytes - 16;
  for (int i = 0; i < Block::kValues; ++i) {
    const int code = std::min(kTop, static_cast<int>((values[i] - grid.offset) * inverse + (kZero + 0.5F)));
    put_split_nibble<16>(nibbles, i, code);
    if constexpr (Block::kBits == 5) nibbles[i / 8 - 4] |= (code >> 4) << (i % 8);
  }
}

template <class Block>
GroupFit fit_of(Values values, int group) {
  return {values.subspan(size_t{Block::kGroup} * group, Block::kGroup), Block::level(0),
          Block::level((1 << Block::kBits) - 1)};
}

// Each group gets its own best grid. Once those are quantised too, it takes the best of the stored ones around it.
template <class Block>
void encode_k_with_offsets(Values values, uint8_t* block) {
  constexpr int kGroups = Block::kValues / Block::kGroup;
  constexpr int kTopScale = 63;
  std::array<Grid, kGroups> wanted;
  Grid largest;
  for (int group = 0; group < kGroups; ++group) {
    wanted[group] = fit_of<Block>(values, group).best_with_offset();
    largest = {std::max(largest.step, wanted[group].step), std::min(largest.offset, wanted[group].offset)};
  }
  const float step_unit = put_f16(block, largest.step / kTopScale);
  const float offset_unit = -put_f16(block + 2, std::abs(largest.offset) / kTopScale);
  for (int group = 0; group < kGroups; ++group) {
    std::array<std::pair<int, int>, 12> choices;
    std::array<Grid, choices.size()> grids;
    const int scale = rounded_within(wanted[group].step * inverse_or_zero(step_unit), 1, kTopScale - 1);
    const int minimum = rounded_within(wanted[group].offset * inverse_or_zero(offset_unit) - 0.5F, 1, kTopScale - 2);
    for (int i = 0; i < std::ssize(grids); ++i) {
      choices[i] = {scale - 1 + i / 4, minimum - 1 + i % 4};
      grids[i] = {step_unit * static_cast<float>(choices[i].first),
                  offset_unit * static_cast<float>(choices[i].second)};
    }
    const GroupFit fit = fit_of<Block>(values, group);
    const size_t best = fit.closest(grids);
    put_k_quant_scales(block + 4, group, choices[best].first, choices[best].second);
    for (int i = 0; i < Block::kGroup; ++i) {
      const int code = fit.level(i, grids[best]);
      put_split_nibble<32>(block + Block::kBytes - 128, group * Block::kGroup + i, code);
      if constexpr (Block::kBits == 5) block[16 + i] |= (code >> 4) << group;
    }
  }
}

void encode_q6_k(Values values, uint8_t* block) {
  std::array<float, Q6_K::kValues / Q6_K::kGroup> wanted{};
  for (int group = 0; group < std::ssize(wanted); ++group) {
    wanted[group] = fit_of<Q6_K>(values, group).best_without_offset().step;
  }
  const float unit = put_f16(block + 208, extreme_of(wanted) / INT8_MIN);
  for (int group = 0; group < std::ssize(wanted); ++group) {
    const int first = rounded_within(wanted[group] * inverse_or_zero(unit) - 1.5F, INT8_MIN, INT8_MAX - 3);
    std::array<Grid, 4> grids;
    for (int i = 0; i < std::ssize(grids); ++i) grids[i] = {unit * static_cast<float>(first + i)};
    const GroupFit fit = fit_of<Q6_K>(values, group);
    const size_t best = fit.closest(grids);
    block[192 + group] = static_cast<uint8_t>(first + static_cast<int>(best));
    for (int i = group * Q6_K::kGroup; i < (group + 1) * Q6_K::kGroup; ++i) {
      const int code = fit.level(i % Q6_K::kGroup, grids[best]) + 32;
      put_split_nibble<64>(block, i, code);
      block[128 + i / 128 * 32 + i % 32] |= (code >> 4) << (i / 32 % 4 * 2);
    }
  }
}

float e2m1_error(Values values, float scale) {
  using Four = float __attribute__((vector_size(16)));
  const Four zero{};
  Four sums{};
  for (size_t first = 0; first < values.size(); first += 4) {
    const auto scaled = load_unaligned<Four>(reinterpret_cast<const uint8_t*>(&values[first])) * (1 / scale);
    const Four size = scaled > zero ? scaled : -scaled;
    // The last place of this number is the distance between the levels near `size`.
    const Four rounder = size < 2 ? zero + 0x1p22F : size < 4 ? zero + 0x1p23F : zero + 0x1p24F;
    const Four difference = size - ((size < kE2m1Max ? size : zero + kE2m1Max) + rounder - rounder);
    sums += difference * difference;
  }
  return (sums[0] + sums[1] + sums[2] + sums[3]) * scale * scale;
}

// Tries the scales that take the group's largest value anywhere from just past 6 down to 4.
void encode_nvfp4(Values values, uint8_t* block) {
  for (int group = 0; group < Nvfp4::kValues / Nvfp4::kGroup; ++group) {
    const Values part = values.subspan(size_t{Nvfp4::kGroup} * group, Nvfp4::kGroup);
    const float largest = std::abs(extreme_of(part));
    if (largest == 0) continue;
    float least = std::numeric_limits<float>::infinity();
    const int last = std::max<int>(1, float_to_e4m3(largest / 4));
    for (int code = std::max(1, float_to_e4m3(largest / kE2m1Max) - 1); code <= last; ++code) {
      if (const float error = e2m1_error(part, e4m3_to_float(code)); error < least) {
        least = error;
        block[group] = code;
      }
    }
    const float scale = e4m3_to_float(block[group]);
    for (int i = 0; i < Nvfp4::kGroup; ++i) {
      put_split_nibble<8>(block + 4, group * Nvfp4::kGroup + i, float_to_e2m1(part[i] / scale));
    }
  }
}

using Encoder = void (*)(Values, uint8_t*);

Encoder encoder_of(DType type) {
  switch (type) {
    case DType::kQ4_0:
      return encode_linear<Q4_0>;
    case DType::kQ4_1:
      return encode_linear<Q4_1>;
    case DType::kQ5_0:
      return encode_linear<Q5_0>;
    case DType::kQ5_1:
      return encode_linear<Q5_1>;
    case DType::kQ8_0:
      return encode_q8_0;
    case DType::kQ4_K:
      return encode_k_with_offsets<Q4_K>;
    case DType::kQ5_K:
      return encode_k_with_offsets<Q5_K>;
    case DType::kQ6_K:
      return encode_q6_k;
    case DType::kNvfp4:
      return encode_nvfp4;
    default:
      fail("there is no quantiser for {}", dtype_name(type));
  }
}

}  // namespace

void quantize_row(DType type, std::span<const float> values, uint8_t* out) {
  const auto store_each = [&](auto convert) {
    for (size_t i = 0; i < values.size(); ++i) store_unaligned(out + i * sizeof(convert(0)), convert(values[i]));
  };
  if (type == DType::kF32) return store_each([](float value) { return value; });
  if (type == DType::kF16) return store_each([](float value) { return float_to_f16(value); });
  if (type == DType::kBF16) return store_each([](float value) { return float_to_bf16(value); });
  const Encoder encode = encoder_of(type);
  const size_t count = block_values(type);
  const int bytes = block_bytes(type);
  std::fill_n(out, row_bytes(type, std::ssize(values)), 0);
  for (size_t first = 0; first < values.size(); first += count, out += bytes) encode(values.subspan(first, count), out);
}

float nvfp4_tensor_scale(float largest) { return largest > 1e-20F ? largest / (4 * kE4m3Max) : 1; }

}  // namespace lockstep
