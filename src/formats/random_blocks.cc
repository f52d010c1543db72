#include "formats/random_blocks.h"

#include <cstring>

#include "formats/blocks.h"

namespace lockstep {
namespace {

constexpr uint64_t kEveryByte = 0x0101010101010101;
constexpr float kE2m1Rms = 2.926F;

// Sets each byte to `base` plus its random bits under `mask`.
void fill_bytes(RandomBits& random, std::span<uint8_t> out, uint8_t mask = 0xFF, uint8_t base = 0) {
  const auto next = [&] { return (random.next() & (mask * kEveryByte)) + base * kEveryByte; };
  size_t at = 0;
  for (; at + 8 <= out.size(); at += 8) store_unaligned(&out[at], next());
  for (; at < out.size(); ++at) out[at] = static_cast<uint8_t>(next());
}

// A triangular distribution, two values from each draw.
template <class Convert>
void fill_reals(RandomBits& random, float deviation, std::span<uint8_t> out, Convert convert) {
  const float step = deviation * 2.4495F / 65536;
  uint64_t bits = 0;
  constexpr size_t kSize = sizeof(convert(0.0F));
  for (size_t i = 0; i < out.size() / kSize; ++i) {
    bits = i % 2 == 0 ? random.next() : bits >> 32;
    const int difference = static_cast<int>(bits & 0xFFFF) - static_cast<int>((bits >> 16) & 0xFFFF);
    store_unaligned(&out[i * kSize], convert(static_cast<float>(difference) * step));
  }
}

// All other bytes of a block may be random, once its one or two f16 fields are set.
struct BlockFields {
  int scale_at;
  float deviation;         // of the values when the scale is 1
  float second_ratio = 0;  // when there is a second field, the multiple of the scale that centres the values
};

BlockFields fields_of(DType type) {
  switch (type) {
    case DType::kQ4_0:
      return {0, 4.64F};
    case DType::kQ4_1:
      return {0, 4.61F, -7.5F};
    case DType::kQ5_0:
      return {0, 9.25F};
    case DType::kQ5_1:
      return {0, 9.23F, -15.5F};
    case DType::kQ8_0:
      return {0, 73.9F};
    case DType::kQ3_K:
      return {108, 43.3F};
    case DType::kQ4_K:
      return {0, 258, 7.5F};
    case DType::kQ5_K:
      return {0, 527, 15.5F};
    case DType::kQ6_K:
      return {208, 1365};
    case DType::kIQ4_NL:
      return {0, 67.4F};
    case DType::kIQ3_S:
      return {0, 138};
    default:
      return {0, 1245};
  }
}

void fill_scaled_blocks(RandomBits& random, DType type, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out);
  const BlockFields fields = fields_of(type);
  const size_t stride = block_bytes(type);
  for (size_t at = fields.scale_at; at < out.size(); at += stride) {
    const auto bits = load_unaligned<uint16_t>(&out[at]);
    const float scale = deviation / fields.deviation * (0.71F + static_cast<float>(bits >> 1) / 59000);
    if (fields.second_ratio == 0) {
      store_unaligned(&out[at], float_to_f16(bits % 2 == 0 ? scale : -scale));
    } else {
      store_unaligned(&out[at], float_to_f16(scale));
      store_unaligned(&out[at + 2], float_to_f16(scale * fields.second_ratio));
    }
  }
}

}  // namespace

float fill_random_blocks(DType type, float deviation, uint64_t seed, std::span<uint8_t> out) {
  RandomBits random(seed);
  switch (type) {
    case DType::kF32:
      fill_reals(random, deviation, out, [](float value) { return value; });
      return 1;
    case DType::kF16:
      fill_reals(random, deviation, out, [](float value) { return float_to_f16(value); });
      return 1;
    case DType::kBF16:
      fill_reals(random, deviation, out, [](float value) { return float_to_bf16(value); });
      return 1;
    case DType::kFp8:
      fill_bytes(random, out, 0x9F, 0x58);  // magnitudes from 16 to 240
      return deviation / 108;
    case DType::kU8:
    case DType::kNvfp4Planes:
      fill_bytes(random, out);
      return deviation / kE2m1Rms;
    case DType::kNvfp4:
      fill_bytes(random, out);
      for (size_t at = 0; at < out.size(); at += Nvfp4::kBytes) {  // scales from 1 to 3.75
        store_unaligned(&out[at], (load_unaligned<uint32_t>(&out[at]) & 0x0F0F0F0F) + 0x38383838);
      }
      return deviation / (kE2m1Rms * 2.317F);
    default:
      fill_scaled_blocks(random, type, deviation, out);
      return 1;
  }
}

}  // namespace lockstep
