#pragma once

#include <cfloat>

#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/simd/lanes.h"

namespace lockstep::cpu {

// Loops along one row.
template <class Simd>
struct RowKernels {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;
  using Ints = typename L::Ints;

  static float dot(const float* left, const float* right, int64_t count) {
    typename L::Logical sums{};
    for (int64_t first = 0; first < count; first += kLogicalLanes) {
      LOCKSTEP_UNROLL
      for (int64_t part = 0; part < L::kPerLogical; ++part) {
        const int64_t i = first + part * L::kCount;
        sums[part] = Simd::fma(L::load_first(left + i, count - i), L::load_first(right + i, count - i), sums[part]);
      }
    }
    return L::total(sums);
  }

  template <class Function>
  static void combine(const float* left, const float* right, float* out, int64_t count, Function function) {
    for (int64_t i = 0; i < count; i += L::kCount) {
      const int64_t rest = count - i;
      L::store_first(out + i, function(L::load_first(left + i, rest), L::load_first(right + i, rest)), rest);
    }
  }

  static void scale(const float* in, float factor, const float* weights, float* out, int64_t count) {
    combine(in, weights, out, count, [factor](Floats value, Floats weight) { return value * factor * weight; });
  }
  static void gate(const Gating& gating, const float* gates, const float* values, float* out, int64_t count) {
    const Floats limit = L::splat(gating.limit);
    const bool clamps = gating.limit > 0;
    const bool is_gelu = gating.activation == Activation::kGelu;
    const float slope = gating.activation == Activation::kQuickGelu ? kQuickGeluSlope : 1;
    const float offset = gating.up_offset != 0 ? gating.up_offset : -0.0F;  // which changes no bit, even of -0
    combine(gates, values, out, count, [=](Floats gate, Floats value) {
      if (clamps) {
        gate = gate > limit ? limit : gate;
        value = value > limit ? limit : L::kLarger(value, -limit);
      }
      return (is_gelu ? L::gelu(gate) : gate * L::sigmoid(slope * gate)) * (value + offset);
    });
  }
  static void gate_by_sigmoid(const float* gates, const float* values, float* out, int64_t count) {
    combine(gates, values, out, count, [](Floats gate, Floats value) { return L::sigmoid(gate) * value; });
  }
  static void soft_cap(float cap, float* values, int64_t count) {
    combine(values, values, values, count, [cap](Floats value, Floats) { return cap * L::tanh(value / cap); });
  }

  // Takes magnitudes up to `limit` to codes up to `largest`. They are zero if the limit is tiny, infinite or NaN.
  struct Rounder {
    Rounder(float limit, float largest)
        : scale(limit / largest), factor(largest / limit), is_ordinary(limit > 1e-30F && limit <= FLT_MAX) {}
    Ints codes(Floats values) const { return is_ordinary ? L::round(values * factor) : Ints{}; }

    float scale;
    float factor;
    bool is_ordinary;
  };

  static void quantize_row(const float* in, int64_t count, ActivationBlock* out, int64_t block_stride) {
    constexpr int64_t kVectors = kBlockCols / L::kCount;
    for (int64_t first = 0; first < count; first += kBlockCols, out += block_stride) {
      std::array<Floats, kVectors> values;
      Ints largest{};
      LOCKSTEP_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        values[v] = L::load_first(in + first + v * L::kCount, count - first - v * L::kCount);
        largest = L::kLarger(largest, L::magnitude_bits(values[v]));
      }
      const Rounder rounder(L::largest_magnitude(largest), 127);
      Ints halves{};  // the second half's sum rides in the upper 16 bits
      LOCKSTEP_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        const Ints codes = rounder.codes(values[v]);
        Simd::narrow_to_bytes(codes, &out->codes[v * L::kCount]);
        halves += v < kVectors / 2 ? codes : codes * 65536;
      }
      const int32_t both = L::reduce(halves, L::kAdd);
      const int32_t low = static_cast<int16_t>(both);
      const int32_t high = (both - low) / 65536;
      out->scale = rounder.scale;
      out->sum = static_cast<float>(low + high);
      out->whole_start = kOriginBits - kWholeBias * (low + high);
      out->half_starts = {kOriginBits - kHalfBias * low, kOriginBits - kHalfBias * high};
    }
  }

  static void finish_panel(const float* sums, int64_t tokens, const PanelOutput& output) {
    const auto [scales, bias, out, stride, rows, accumulate] = output;
    for (int64_t token = 0; token < tokens; ++token) {
      LOCKSTEP_UNROLL
      for (int64_t i = 0; i < kPanelRows; i += L::kCount) {
        float* to = out + token * stride + i;
        const Floats value = L::load(sums + token * kPanelRows + i) * L::load(scales + i) + L::load(bias + i);
        L::store_first(to, accumulate ? L::load_first(to, rows - i) + value : value, rows - i);
      }
    }
  }

  static uint32_t read_all(const uint8_t* data, int64_t bytes) {
    typename L::Words sum{};
    for (int64_t line = 0; line + kCacheLine <= bytes; line += kCacheLine) {
      __builtin_prefetch(data + line + kPrefetchBytes, 0, 2);
      LOCKSTEP_UNROLL
      for (int64_t part = 0; part < L::kPerLogical; ++part) {
        sum += L::template load<typename L::Words>(data + line + part * sizeof(sum));
      }
    }
    return L::reduce(sum, L::kAdd);
  }
};

}  // namespace lockstep::cpu
