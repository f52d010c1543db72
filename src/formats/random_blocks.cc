#include "formats/random_blocks.h"

#include <utility>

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

// All other bytes of a block may be random, once its scale and any offset are set.
template <BlockFormat Block>
float fill(Block /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out);
  for (uint8_t* block = out.data(); block < out.data() + out.size(); block += Block::kBytes) {
    const uint16_t bits = scale_word<Block>(block);
    const float size = deviation / Block::kRandomRms * (0.71F + static_cast<float>(bits >> 1) / 59000);
    const float scale = Block::kHasOffset || bits % 2 == 0 ? size : -size;
    if constexpr (Block::kScales == ScaleKind::kF32) {
      store_unaligned(block, round_to_bf16(scale));  // as files have it
      // Zero points lie in the middle quarter of the levels.
      if constexpr (Block::kHasOffset) block[4] = static_cast<uint8_t>(Block::zero_level(block) >> (10 - Block::kBits));
    } else if constexpr (requires { Block::kScaleAt; }) {
      store_unaligned(block + Block::kScaleAt, float_to_f16(scale));
      if constexpr (Block::kHasOffset) {
        store_unaligned(block + Block::kScaleAt + 2, float_to_f16(scale * Block::kRandomCentre));
      }
    } else {
      Block::set_scale_word(block, float_to_f16(scale));
    }
  }
  return 1;
}

// Scales are two neighbouring powers of two, mixed so that the deviation comes out.
float fill(Mxfp4 /*format*/, RandomBits& random, float deviation, std::span<uint8_t> out) {
  fill_bytes(random, out);
  const uint32_t exponent = float_to_bits(deviation / kE2m1Rms) >> 23;
  const float excess = deviation / kE2m1Rms / bits_to_float(exponent << 23);
  const auto larger = static_cast<int>(256 * (excess * excess - 1) / 3);
  for (size_t at = 0; at < out.size(); at += Mxfp4::kBytes) out[at] = exponent + (out[at] < larger ? 1 : 0);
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

float fill(BytesFormat auto /*format*/, RandomBits& random, float /*deviation*/, std::span<uint8_t> out) {
  fill_bytes(random, out);
  return 1;
}

}  // namespace

std::vector<int32_t> random_order(int count, uint64_t seed) {
  RandomBits random(seed);
  std::vector<int32_t> order(count);
  for (int i = 0; i < count; ++i) {
    order[i] = i;
    std::swap(order[i], order[random.next() % (i + 1)]);
  }
  return order;
}

float fill_random_blocks(DType type, float deviation, uint64_t seed, std::span<uint8_t> out) {
  RandomBits random(seed);
  return visit_format(type, [&](auto format) { return fill(format, random, deviation, out); });
}

}  // namespace lockstep
