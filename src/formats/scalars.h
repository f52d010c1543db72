#pragma once

// Conversions between float and the narrow number formats, in integer arithmetic so that host and device agree.

#include <cstdint>
#include <cstring>

#include "base/host_device.h"

namespace lockstep {

inline constexpr float kE4m3Max = 448;
inline constexpr float kE2m1Max = 6;

template <class T>
LOCKSTEP_HOST_DEVICE inline T load_unaligned(const uint8_t* bytes) {
  T value;
  memcpy(&value, bytes, sizeof(T));
  return value;
}

template <class T>
LOCKSTEP_HOST_DEVICE inline void store_unaligned(uint8_t* bytes, T value) {
  memcpy(bytes, &value, sizeof(T));
}

LOCKSTEP_HOST_DEVICE inline uint32_t float_to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

LOCKSTEP_HOST_DEVICE inline float bits_to_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

namespace minifloat {

// The magnitude of a format with the given mantissa width and exponent bias. It knows no infinity or NaN.
template <int kMantissaBits, int kBias>
LOCKSTEP_HOST_DEVICE inline float widen(uint32_t magnitude) {
  if ((magnitude >> kMantissaBits) == 0) {
    return static_cast<float>(magnitude) * bits_to_float(uint32_t{128 - kBias - kMantissaBits} << 23);
  }
  return bits_to_float((magnitude << (23 - kMantissaBits)) + (uint32_t{127 - kBias} << 23));
}

// The inverse of widen, to nearest even, for a magnitude that does not overflow.
template <int kMantissaBits, int kBias>
LOCKSTEP_HOST_DEVICE inline uint32_t narrow(uint32_t float_magnitude) {
  if (float_magnitude < (uint32_t{128 - kBias} << 23)) {
    // Adding a number whose last place is the subnormal step lets the adder do the rounding.
    constexpr uint32_t kAnchor = uint32_t{151 - kBias - kMantissaBits} << 23;
    return float_to_bits(bits_to_float(float_magnitude) + bits_to_float(kAnchor)) - kAnchor;
  }
  constexpr int kDropped = 23 - kMantissaBits;
  const uint32_t rebiased = float_magnitude - (uint32_t{127 - kBias} << 23);
  return (rebiased + (1U << (kDropped - 1)) - 1 + ((rebiased >> kDropped) & 1)) >> kDropped;
}

LOCKSTEP_HOST_DEVICE inline float with_sign(float magnitude, uint32_t negative) {
  return bits_to_float(float_to_bits(magnitude) | (negative << 31));
}

}  // namespace minifloat

LOCKSTEP_HOST_DEVICE inline float bf16_to_float(uint16_t code) { return bits_to_float(uint32_t{code} << 16); }

LOCKSTEP_HOST_DEVICE inline float f16_to_float(uint16_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  const float value =
      magnitude >= 0x7C00 ? bits_to_float(0x7F800000 | (magnitude << 13)) : minifloat::widen<10, 15>(magnitude);
  return minifloat::with_sign(value, code >> 15);
}

// The NaN codes 0x7F and 0xFF read as +480 and -480, as shifting their bits gives on the GPU. Loading refuses them.
LOCKSTEP_HOST_DEVICE inline float e4m3_to_float(uint8_t code) {
  return minifloat::with_sign(minifloat::widen<3, 7>(code & 0x7FU), code >> 7);
}

// Half of 2^(code - 127). As in ggml, the NaN code 255 is read by that rule too; loading refuses it.
LOCKSTEP_HOST_DEVICE inline float half_of_e8m0(uint8_t code) {
  return bits_to_float(code < 2 ? 0x00200000U << code : (code - 1U) << 23);
}

// Reads the low four bits.
LOCKSTEP_HOST_DEVICE inline float e2m1_to_float(uint8_t code) {
  return minifloat::with_sign(minifloat::widen<1, 1>(code & 7U), (code >> 3) & 1);
}

LOCKSTEP_HOST_DEVICE inline uint16_t float_to_bf16(float value) {
  const uint32_t bits = float_to_bits(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<uint16_t>((bits >> 16) | 0x40);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

LOCKSTEP_HOST_DEVICE inline uint16_t float_to_f16(float value) {
  const uint32_t sign = (float_to_bits(value) >> 16) & 0x8000;
  const uint32_t magnitude = float_to_bits(value) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return static_cast<uint16_t>(sign | 0x7E00);
  if (magnitude >= float_to_bits(65520.0F)) return static_cast<uint16_t>(sign | 0x7C00);
  return static_cast<uint16_t>(sign | minifloat::narrow<10, 15>(magnitude));
}

// Saturates at 448, and so never gives a NaN code.
LOCKSTEP_HOST_DEVICE inline uint8_t float_to_e4m3(float value) {
  const uint32_t sign = (float_to_bits(value) >> 24) & 0x80;
  const uint32_t magnitude = float_to_bits(value) & 0x7FFFFFFF;
  return static_cast<uint8_t>(sign | (magnitude >= float_to_bits(448.0F) ? 0x7E : minifloat::narrow<3, 7>(magnitude)));
}

// Saturates at 6.
LOCKSTEP_HOST_DEVICE inline uint8_t float_to_e2m1(float value) {
  const uint32_t sign = (float_to_bits(value) >> 28) & 8;
  const uint32_t magnitude = float_to_bits(value) & 0x7FFFFFFF;
  return static_cast<uint8_t>(sign | (magnitude >= float_to_bits(6.0F) ? 7 : minifloat::narrow<1, 1>(magnitude)));
}

LOCKSTEP_HOST_DEVICE inline float round_to_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }
LOCKSTEP_HOST_DEVICE inline float load_f16(const uint8_t* at) { return f16_to_float(load_unaligned<uint16_t>(at)); }

}  // namespace lockstep
