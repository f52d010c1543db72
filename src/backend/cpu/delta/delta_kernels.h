#pragma once

#include "backend/cpu/simd/row_kernels.h"

namespace lockstep::cpu {

template <class Simd>
struct DeltaKernels {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;

  static void convolve(const std::array<const float*, kConvTaps>& inputs, const float* taps, float* out,
                       int64_t count) {
    for (int64_t i = 0; i < count; i += L::kCount) {
      Floats sum{};
      LOCKSTEP_UNROLL
      for (int tap = 0; tap < kConvTaps; ++tap) {
        sum =
            Simd::fma(L::load_first(taps + tap * count + i, count - i), L::load_first(inputs[tap] + i, count - i), sum);
      }
      L::store_first(out + i, L::silu(sum), count - i);
    }
  }

  static void channel_decays(float rate, float floor, const float* gates, const float* biases, float* out,
                             int64_t count) {
    RowKernels<Simd>::combine(gates, biases, out, count, [=](Floats gate, Floats bias) {
      const Floats exponent = floor < 0 ? floor * L::sigmoid(-rate * (gate + bias)) : rate * L::softplus(gate + bias);
      const Floats small = L::exp_negative(L::magnitude(exponent));
      return exponent > 0 ? 1 / small : small;
    });
  }

  // The output comes from the old state, o = decay S^T q + correction (q . k), so one pass serves both products.
  // A decay for each channel cannot be taken out of the sums, so that pass applies it.
  template <bool kPerChannel>
  static void advance(const DeltaStep& given, int64_t size, float* state, float* out) {
    const DeltaStep step = given;
    const Floats decay = L::splat(kPerChannel ? 1 : *step.decay);
    std::array<Floats, L::kPerPanel> by_key{};
    std::array<Floats, L::kPerPanel> by_query{};
    for (int64_t i = 0; i < size; ++i) {
      LOCKSTEP_UNROLL
      for (int64_t v = 0; v < L::kPerPanel; ++v) {
        Floats entry = L::load(state + i * kPanelRows + v * L::kCount);
        if constexpr (kPerChannel) {
          entry *= step.decay[i];
          L::store(state + i * kPanelRows + v * L::kCount, entry);
        }
        by_key[v] = Simd::fma(entry, L::splat(step.key[i]), by_key[v]);
        by_query[v] = Simd::fma(entry, L::splat(step.query[i]), by_query[v]);
      }
    }
    std::array<Floats, L::kPerPanel> correction;
    LOCKSTEP_UNROLL
    for (int64_t v = 0; v < L::kPerPanel; ++v) {
      correction[v] = step.beta * Simd::fma(-decay, by_key[v], L::load(step.value + v * L::kCount));
      L::store(out + v * L::kCount, Simd::fma(correction[v], L::splat(step.query_dot_key), decay * by_query[v]));
    }
    for (int64_t i = 0; i < size; ++i) {
      const Floats key = L::splat(step.key[i]);
      LOCKSTEP_UNROLL
      for (int64_t v = 0; v < L::kPerPanel; ++v) {
        float* entry = state + i * kPanelRows + v * L::kCount;
        L::store(entry, Simd::fma(key, correction[v], decay * L::load(entry)));
      }
    }
  }
};

}  // namespace lockstep::cpu
