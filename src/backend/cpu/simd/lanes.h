#pragma once

// Vector helpers over a `Simd` type, which each instruction set's source file supplies. Only templates over that
// type belong in kernel headers: the linker could pick a plain inline function's AVX-512 copy for every caller.

#include <array>
#include <cstdint>
#include <cstring>

#include "backend/cpu/gemm/layout.h"

#define LOCKSTEP_UNROLL _Pragma("GCC unroll 32")

namespace lockstep::cpu {

// Float sums run over this many lanes at every vector width.
inline constexpr int64_t kLogicalLanes = 16;
// How far ahead weights are prefetched.
inline constexpr int64_t kPrefetchBytes = 4096;

template <class Simd>
struct Lanes {
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using Words = typename Simd::Words;
  static constexpr int64_t kCount = sizeof(Floats) / sizeof(float);
  static constexpr int64_t kPerLogical = kLogicalLanes / kCount;
  static constexpr int64_t kPerPanel = kPanelRows / kCount;
  using Logical = std::array<Floats, kPerLogical>;

  static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

  template <class Vector = Floats>
  static Vector load(const void* from) {
    Vector vector;
    memcpy(&vector, from, sizeof(vector));
    return vector;
  }
  static void store(float* to, Floats values) { memcpy(to, &values, sizeof(values)); }

  // Lanes from `count` on read as zero, or are not written.
  static Floats load_first(const float* from, int64_t count) {
    if (count >= kCount) [[likely]] {
      return load(from);
    }
    std::array<float, kCount> padded{};
    if (count > 0) memcpy(padded.data(), from, count * sizeof(float));
    return load(padded.data());
  }
  static void store_first(float* to, Floats values, int64_t count) {
    if (count >= kCount) [[likely]] {
      return store(to, values);
    }
    std::array<float, kCount> all;
    store(all.data(), values);
    if (count > 0) memcpy(to, all.data(), count * sizeof(float));
  }

  static Floats splat(float value) { return value - Floats{}; }
  static Ints splat_int(int32_t value) { return Ints{} + value; }
  static Words splat_word(const void* from) { return Words{} + load<uint32_t>(from); }
  static Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
  static Ints bits_of(Floats values) { return __builtin_bit_cast(Ints, values); }
  static Ints magnitude_bits(Floats values) { return bits_of(values) & 0x7FFFFFFF; }
  static Floats magnitude(Floats values) { return __builtin_bit_cast(Floats, magnitude_bits(values)); }

  static Ints indices() {
    static constexpr std::array<int32_t, 16> kIndices{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(&kIndices);
  }

  // To nearest even, for magnitudes below 2^22.
  static Ints round(Floats values) { return bits_of(values + kOrigin) - kOriginBits; }

  // Combines the upper half with the lower until one lane is left.
  template <class Vector, class Combine>
  static auto reduce(Vector v, Combine combine) {
    if constexpr (sizeof(Vector) == 64) {
      return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                            __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                    combine);
    } else if constexpr (sizeof(Vector) == 32) {
      return reduce(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3), __builtin_shufflevector(v, v, 4, 5, 6, 7)),
                    combine);
    } else {
      const Vector pairs = combine(v, __builtin_shufflevector(v, v, 2, 3, 2, 3));
      return combine(pairs, __builtin_shufflevector(pairs, pairs, 1, 1, 1, 1))[0];
    }
  }
  static constexpr auto kAdd = [](auto a, auto b) { return a + b; };
  static constexpr auto kLarger = [](auto held, auto other) { return other > held ? other : held; };

  // Compared as bits, a NaN is the largest.
  static float largest_magnitude(Ints magnitudes) { return __builtin_bit_cast(float, reduce(magnitudes, kLarger)); }

  static float total(Logical sums) {
    if constexpr (kPerLogical == 4) sums = {sums[0] + sums[2], sums[1] + sums[3]};
    if constexpr (kPerLogical >= 2) sums[0] += sums[1];
    return reduce(sums[0], kAdd);
  }

  // exp(-gap) for gap >= 0. It is zero beyond 64, which keeps slow subnormal numbers out of later products.
  static Floats exp_negative(Floats gap) {
    const Floats shifted = Simd::fma(gap, splat(-1.44269502F), splat(0x1.8p23F + 127));
    const Floats power = shifted - (0x1.8p23F + 127);
    const Floats rest = Simd::fma(power, splat(-1.42860677e-6F), Simd::fma(power, splat(-0.693145752F), -gap));
    Floats series = Simd::fma(splat(1.0F / 720), rest, splat(1.0F / 120));
    series = Simd::fma(series, rest, splat(1.0F / 24));
    series = Simd::fma(series, rest, splat(1.0F / 6));
    series = Simd::fma(series, rest, splat(0.5F));
    series = Simd::fma(series, rest, splat(1));
    series = Simd::fma(series, rest, splat(1));
    const auto scale = __builtin_bit_cast(Floats, __builtin_bit_cast(Words, shifted) << 23);
    return gap > 64 ? Floats{} : series * scale;
  }

  static Floats sigmoid(Floats x) {
    const Floats small = exp_negative(magnitude(x));
    return (x < 0 ? small : splat(1)) / (1 + small);
  }
  static Floats silu(Floats x) { return x * sigmoid(x); }
  // The tanh form, since (1 + tanh(y)) / 2 = sigmoid(2 y).
  static Floats gelu(Floats x) { return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x)); }

  // Near zero, 1 - exp(-2 x) would cancel.
  static Floats tanh(Floats x) {
    const Floats small = exp_negative(2 * magnitude(x));
    const Floats far = (1 - small) / (1 + small);
    const Floats square = x * x;
    const Floats series = -1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315 + square * (62.0F / 2835)));
    return magnitude(x) < 0.25F ? x + x * square * series : (x < 0 ? -far : far);
  }

  // log(1 + s) = 2 atanh(s / (2 + s)), whose argument is at most a third here.
  static Floats softplus(Floats x) {
    const Floats small = exp_negative(magnitude(x));
    const Floats ratio = small / (2 + small);
    const Floats floored = kLarger(ratio, splat(1e-6F));  // a tiny ratio's square would be subnormal
    const Floats square = floored * floored;
    Floats series = splat(2.0F / 15);
    LOCKSTEP_UNROLL
    for (int power = 13; power > 0; power -= 2) series = series * square + 2.0F / static_cast<float>(power);
    return (x < 0 ? Floats{} : x) + ratio * series;
  }
};

}  // namespace lockstep::cpu
