#pragma once

// Formats with no scales among their values. traits.h describes the interface.

#include <cstdint>
#include <string_view>

#include "formats/dtype.h"
#include "formats/scalars.h"

namespace lockstep {

// A value is one Word, which widen() decodes and narrow() encodes. kInfinity has all of the exponent's bits set.
template <class Stored, Encoding kKind = Encoding::kFloat>
struct OneWordEach {
  using Word = Stored;
  static constexpr Encoding kEncoding = kKind;
  static constexpr int kValues = 1;
  static constexpr int kBytes = sizeof(Word);
};

template <>
struct Traits<DType::kF32> : OneWordEach<uint32_t> {
  static constexpr std::string_view kName = "F32", kSafetensorsName = "F32";
  static constexpr GgufFacts kGguf = {.tensor_type = 0, .file_type = 0};
  static constexpr Word kInfinity = 0x7F800000;

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return bits_to_float(word); }
  static Word narrow(float value) { return float_to_bits(value); }
};

template <>
struct Traits<DType::kF16> : OneWordEach<uint16_t> {
  static constexpr std::string_view kName = "F16", kSafetensorsName = "F16";
  static constexpr GgufFacts kGguf = {.tensor_type = 1, .file_type = 1};
  static constexpr Word kInfinity = 0x7C00;

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return f16_to_float(word); }
  static Word narrow(float value) { return float_to_f16(value); }
};

template <>
struct Traits<DType::kBF16> : OneWordEach<uint16_t> {
  static constexpr std::string_view kName = "BF16", kSafetensorsName = "BF16";
  static constexpr GgufFacts kGguf = {.tensor_type = 30, .file_type = 32};
  static constexpr Word kInfinity = 0x7F80;

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return bf16_to_float(word); }
  static Word narrow(float value) { return float_to_bf16(value); }
};

// E4M3. Its range is too short to be written without a scale from outside.
template <>
struct Traits<DType::kFp8> : OneWordEach<uint8_t> {
  static constexpr std::string_view kName = "FP8", kSafetensorsName = "F8_E4M3";
  static constexpr GgufFacts kGguf = {};

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return e4m3_to_float(word); }
};

template <>
struct Traits<DType::kU8> : OneWordEach<uint8_t, Encoding::kBytes> {
  static constexpr std::string_view kName = "U8", kSafetensorsName = "U8";
  static constexpr GgufFacts kGguf = {};

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return word; }
};

template <>
struct Traits<DType::kI8> : OneWordEach<int8_t, Encoding::kBytes> {
  static constexpr std::string_view kName = "I8", kSafetensorsName = "I8";
  static constexpr GgufFacts kGguf = {};

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return word; }
};

template <>
struct Traits<DType::kI32> : OneWordEach<int32_t, Encoding::kBytes> {
  static constexpr std::string_view kName = "I32", kSafetensorsName = "I32";
  static constexpr GgufFacts kGguf = {};

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return static_cast<float>(word); }
};

template <>
struct Traits<DType::kI64> : OneWordEach<int64_t, Encoding::kBytes> {
  static constexpr std::string_view kName = "I64", kSafetensorsName = "I64";
  static constexpr GgufFacts kGguf = {};

  LOCKSTEP_HOST_DEVICE static float widen(Word word) { return static_cast<float>(word); }
};

// NVFP4 in safetensors: two E2M1 codes in a byte, the even one low, and a ScalePlane with one E4M3 for 16 values.
template <>
struct Traits<DType::kNvfp4Planes> {
  static constexpr std::string_view kName = "NVFP4_PLANES", kSafetensorsName = {};
  static constexpr GgufFacts kGguf = {};
  static constexpr Encoding kEncoding = Encoding::kPlanes;
  static constexpr int kValues = 2, kBytes = 1;

  LOCKSTEP_HOST_DEVICE static int code(const uint8_t* codes, int64_t i) { return codes[i / 2] >> (i % 2 * 4) & 15; }
};

using Fp8 = Traits<DType::kFp8>;
using Nvfp4Planes = Traits<DType::kNvfp4Planes>;

}  // namespace lockstep
