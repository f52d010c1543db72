#include "formats/random_blocks.h"

#include "formats/traits.h"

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
template <FloatFormat Format>
float fill(Format /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  const float step = deviation * 2.4495F / 65536;
  uint64_t bits = 0;
  for (size_t i = 0; i < out.size() / Format::kBytes; ++i) {
    bits = i % 2 == 0 ? random.next() : bits >> 32;
    const int difference = static_cast<int>(bits & 0xFFFF) - static_cast<int>((bits >> 16) & 0xFFFF);
    store_unaligned(&out[i * Format::kBytes], Format::narrow(static_cast<float>(difference) * step));
  }
  return 1;
}

// All other bytes of a block may be random, once its one or two F16 fields are set.
template <BlockFormat Block>
float fill(Block /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out);
  for (size_t at = Block::kScaleAt; at < out.size(); at += Block::kBytes) {
    const auto bits = load_unaligned<uint16_t>(&out[at]);
    const float scale = deviation / Block::kRandomRms * (0.71F + static_cast<float>(bits >> 1) / 59000);
    store_unaligned(&out[at], float_to_f16(Block::kHasOffset || bits % 2 == 0 ? scale : -scale));
    if constexpr (Block::kHasOffset) store_unaligned(&out[at + 2], float_to_f16(scale * Block::kRandomCentre));
  }
  return 1;
}

float fill(Fp8 /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out, 0x9F, 0x58);  // magnitudes from 16 to 240
  return deviation / 108;
}

float fill(Nvfp4 /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out);
  for (size_t at = 0; at < out.size(); at += Nvfp4::kBytes) {  // scales from 1 to 3.75
    store_unaligned(&out[at], (load_unaligned<uint32_t>(&out[at]) & 0x0F0F0F0F) + 0x38383838);
  }
  return deviation / (kE2m1Rms * 2.317F);
}

float fill(Nvfp4Planes /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out);
  return deviation / kE2m1Rms;
}

float fill(U8 /*format*/, RandomBits& random, float /*deviation*/, std::span<uint8_t> out) {
  fill_bytes(random, out);
  return 1;
}

}  // namespace

float fill_random_blocks(DType type, float deviation, uint64_t seed, std::span<uint8_t> out) {
  RandomBits random(seed);
  return visit_format(type, [&](auto format) { return fill(format, random, deviation, out); });
}

}  // namespace lockstep
