#include "formats/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "formats/matrix_view.h"
#include "formats/random_blocks.h"

namespace lockstep {
namespace {

constexpr int kValues = 1 << 14;

struct Quality {
  DType type;
  double relative_error;  // allowed on bell-shaped values
};

// Plain rounding between a group's extremes misses the K-quants' bounds, and scaling to 6 misses NVFP4's.
constexpr Quality kQualities[] = {{DType::kQ8_0, 0.0055}, {DType::kQ6_K, 0.0175}, {DType::kQ5_K, 0.0355},
                                  {DType::kQ5_1, 0.0380}, {DType::kQ5_0, 0.0425}, {DType::kQ4_K, 0.0705},
                                  {DType::kQ4_1, 0.0780}, {DType::kQ4_0, 0.0850}, {DType::kNvfp4, 0.0830}};

std::vector<float> bell_values(uint64_t seed, float size) {
  RandomBits random(seed);
  std::vector<float> values(kValues);
  for (float& value : values) {
    for (int i = 0; i < 8; ++i) value += size * (static_cast<float>(random.next() >> 40) * 0x1p-24F - 0.5F);
  }
  return values;
}

std::vector<float> round_trip(DType type, std::vector<float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const float scale = type == DType::kNvfp4 ? nvfp4_tensor_scale(largest) : 1;
  for (float& value : values) value /= scale;
  std::vector<uint8_t> stored(row_bytes(type, kValues), 0xFF);
  quantize_row(type, values, stored.data());
  dequantize_row({type, 1, kValues, stored.data(), {}, scale}, 0, values);
  return values;
}

double relative_error(DType type, const std::vector<float>& values) {
  const std::vector<float> stored = round_trip(type, values);
  double errors = 0;
  double squares = 0;
  for (int i = 0; i < kValues; ++i) {
    errors += std::pow(double{stored[i]} - values[i], 2);
    squares += std::pow(double{values[i]}, 2);
  }
  return std::sqrt(errors / squares);
}

TEST(Quantize, ComesCloseAtEverySize) {
  for (const auto& [type, allowed] : kQualities) {
    for (const float size : {0.03F, 1.0F, 2000.0F}) {
      EXPECT_LT(relative_error(type, bell_values(1, size)), allowed) << dtype_name(type) << " " << size;
    }
  }
}

TEST(Quantize, CopesWithOneSidedConstantAndSpikyValues) {
  for (const auto& [type, allowed] : kQualities) {
    for (const float centre : {-3.0F, 3.0F}) {
      std::vector<float> shifted = bell_values(2, 1);
      for (float& value : shifted) value += centre;
      std::vector<float> spiky = bell_values(3, 0.001F);
      for (int i = 0; i < kValues; i += 300) spiky[i] = centre;
      for (const auto& values : {shifted, spiky, std::vector(kValues, centre)}) {
        EXPECT_LT(relative_error(type, values), 1.2 * allowed) << dtype_name(type) << " " << values[1];
      }
    }
  }
}

TEST(Quantize, ZerosAndVanishingValuesGiveZeros) {
  for (const Quality& quality : kQualities) {
    for (const float size : {0.0F, 1e-42F, 1e-31F, 1e-25F}) {
      EXPECT_EQ(round_trip(quality.type, bell_values(4, size)), std::vector(kValues, 0.0F)) << dtype_name(quality.type);
    }
  }
}

TEST(Quantize, NamesATypeThatItCannotWrite) { EXPECT_THROW(round_trip(DType::kIQ3_S, bell_values(5, 1)), Error); }

}  // namespace
}  // namespace lockstep
