#pragma once

#include "backend/cpu/gemm/quant_packing.h"
#include "backend/cpu/simd/kernels.h"
#include "backend/cpu/simd/lanes.h"

namespace lockstep::cpu {

// One kernel for every token count: a block of weights is unpacked into registers, and all tokens pass by it.
// For each block in order, with exact integer dot products:
//   sum += (sum over its groups of scale * dot + offset * sum of activation codes) * activation scale
template <class Simd, QuantLayout kLayout>
struct QuantizedGemm {
  using L = Lanes<Simd>;
  using Floats = typename L::Floats;
  using Ints = typename L::Ints;
  using Words = typename L::Words;

  // ActivationBlock has sums for a whole block and for its halves, and start_of() scales their bias by shifting.
  static_assert(kLayout.groups <= 2 && (kLayout.bias & (kLayout.bias - 1)) == 0);
  static constexpr int kVectors = Simd::kDotVectors;
  static constexpr int kGroupWords = kBlockWords / kLayout.groups;
  // Of one row of a block with its share of the header, rounded up.
  static constexpr int64_t kRowBytes = (kLayout.header_at(kBlocksPerSuper) - 1) / (kBlocksPerSuper * kPanelRows) + 1;
  // Where unsigned bytes this large could saturate, the weights become signed again.
  static constexpr bool kSigned = kLayout.largest_byte() > Simd::kLargestUnsigned;
  static constexpr int kBias = kSigned ? 0 : kLayout.bias;
  static constexpr int kRunLimit = Simd::run_length(kLayout.largest_byte());
  static constexpr int kRun = kRunLimit < kGroupWords ? kRunLimit : kGroupWords;

  struct Weights {
    std::array<Words, kBlockWords> words;
    std::array<Floats, 2> scales;
    std::array<Floats, kLayout.groups> offsets;
    Floats origin_term;  // -kOrigin * scales[0], which is exact
  };

  static Ints start_of(const ActivationBlock& x, int group) {
    if constexpr (kBias == 0) {
      return L::splat_int(kOriginBits);
    } else {
      constexpr int kShift = __builtin_ctz(kLayout.groups == 1 ? kWholeBias : kHalfBias) - __builtin_ctz(kBias);
      const Ints held = L::splat_int(kLayout.groups == 1 ? x.whole_start : x.half_starts[group]);
      if constexpr (kShift < 0) {
        return (held - kOriginBits) * (1 << -kShift) + kOriginBits;
      } else {
        return (held >> kShift) + (kOriginBits - (kOriginBits >> kShift));
      }
    }
  }

  // The sum of a group's activation codes. That of half a block comes times -kHalfBias, which unpack() takes back.
  static Floats code_sum(const ActivationBlock& x, int group) {
    if constexpr (kLayout.groups == 1) return L::splat(x.sum);
    return __builtin_bit_cast(Floats, L::splat_int(x.half_starts[group])) - kOrigin;
  }

  static Floats load_scales(const uint8_t* header, const uint8_t* scales, int64_t row) {
    if constexpr (kLayout.scales == ScaleKind::kF16) return Simd::widen_f16(scales + 2 * row);
    if constexpr (kLayout.scales == ScaleKind::kE4m3) return Simd::widen_e4m3(scales + row);
    if constexpr (kLayout.scales == ScaleKind::kF32) return L::template load<Floats>(scales + 4 * row);
    if constexpr (kLayout.scales == ScaleKind::kE8m0) {
      return __builtin_bit_cast(Floats, (Simd::widen_bytes(scales + row) & 255) << 23);
    }
    return Simd::widen_f16(header + 2 * row) * L::to_floats(Simd::widen_bytes(scales + row));
  }

  [[gnu::always_inline]] static void unpack(const uint8_t* header, const uint8_t* block, const uint8_t* table,
                                            int64_t row, Weights& weights) {
    const auto load_stripe = [&](int stripe) {
      return L::template load<Words>(block + stripe * kStripeBytes + 4 * row);
    };
    LOCKSTEP_UNROLL
    for (int word = 0; word < kBlockWords; ++word) {
      Words bytes = join_planes<kLayout.bits>(word, load_stripe);
      if constexpr (kLayout.has_table) bytes = Simd::look_up(table, bytes);
      weights.words[word] = kSigned ? bytes ^ 0x80808080U : bytes;
    }
    LOCKSTEP_UNROLL
    for (int group = 0; group < kLayout.groups; ++group) {
      weights.scales[group] = load_scales(header, block + kLayout.scales_at(group), row);
    }
    weights.origin_term = -kOrigin * weights.scales[0];
    if constexpr (kLayout.has_offset && kLayout.scales == ScaleKind::kF32) {
      weights.offsets[0] = -weights.scales[0] * L::to_floats(Simd::widen_bytes(block + kLayout.offsets_at(0) + row));
    } else if constexpr (kLayout.has_offset) {
      LOCKSTEP_UNROLL
      for (int group = 0; group < kLayout.groups; ++group) {
        weights.offsets[group] = load_scales(header + 2 * kPanelRows, block + kLayout.offsets_at(group), row);
        if constexpr (kLayout.groups == 2) weights.offsets[group] *= -1.0F / kHalfBias;
      }
    }
  }

  template <int kTokens>
  [[gnu::always_inline]] static void add_block(const std::array<Weights, kVectors>& weights, const ActivationBlock* in,
                                               float* sums) {
    constexpr int kSums = kTokens * kVectors;
    std::array<Floats, kSums> terms;
    LOCKSTEP_UNROLL
    for (int group = 0; group < kLayout.groups; ++group) {
      std::array<Ints, kSums> dots;
      LOCKSTEP_UNROLL
      for (int i = 0; i < kSums; ++i) dots[i] = start_of(in[i / kVectors], group);
      LOCKSTEP_UNROLL
      for (int run = 0; run < kGroupWords / kRun; ++run) {
        const int64_t word = group * kGroupWords + run * kRun;
        LOCKSTEP_UNROLL
        for (int i = 0; i < kSums; ++i) {
          dots[i] = Simd::template add_products<kRun, kSigned>(dots[i], &weights[i % kVectors].words[word],
                                                               &in[i / kVectors].codes[4 * word]);
        }
      }
      LOCKSTEP_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const Weights& w = weights[i % kVectors];
        const auto dot = __builtin_bit_cast(Floats, dots[i]);
        terms[i] =
            group == 0 ? Simd::fma(dot, w.scales[0], w.origin_term) : Simd::fma(dot - kOrigin, w.scales[1], terms[i]);
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const ActivationBlock& x = in[i / kVectors];
      LOCKSTEP_UNROLL
      for (int group = 0; group < (kLayout.has_offset ? kLayout.groups : 0); ++group) {
        terms[i] = Simd::fma(weights[i % kVectors].offsets[group], code_sum(x, group), terms[i]);
      }
      terms[i] = Simd::fma(terms[i], L::splat(x.scale), L::load(sums + sum_index(i)));
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) L::store(sums + sum_index(i), terms[i]);
  }

  static int64_t sum_index(int i) { return i / kVectors * kPanelRows + i % kVectors * L::kCount; }

  // A lone token has a loop of its own, in which the unpacked weights never wait in memory for a second use.
  template <bool kIsLone>
  static void run(const PanelFormat& format, const uint8_t* panel, const Operand in, float* sums) {
    constexpr int64_t kPassRows = kVectors * L::kCount;
    const int64_t blocks = (format.cols + kBlockCols - 1) / kBlockCols;
    const ActivationBlock* activations = in.blocks;
    for (int64_t index = 0; index < blocks; ++index, activations += in.block_stride) {
      const uint8_t* block = panel + kLayout.block_at(index);
#pragma GCC unroll 1
      for (int64_t row = 0; row < kPanelRows; row += kPassRows) {
        // Spread over the passes: a burst of requests stalls until the first ones have been served.
        LOCKSTEP_UNROLL
        for (int64_t line = 0; line < kPassRows * kRowBytes; line += kCacheLine) {
          __builtin_prefetch(block + kPrefetchBytes + row * kRowBytes + line, 0, 2);
        }
        std::array<Weights, kVectors> weights;
        LOCKSTEP_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          unpack(panel + kLayout.header_at(index), block, format.table.data(), row + v * L::kCount, weights[v]);
        }
        const int64_t tokens = kIsLone ? 1 : in.tokens;
        int64_t token = 0;
        for (; token + Simd::kDotTokens <= tokens; token += Simd::kDotTokens) {
          add_block<Simd::kDotTokens>(weights, activations + token, sums + token * kPanelRows + row);
        }
        for (; token < tokens; ++token) add_block<1>(weights, activations + token, sums + token * kPanelRows + row);
      }
    }
  }

  static void multiply(const PanelFormat& format, const uint8_t* panel, const Operand& in, float* sums) {
    memset(sums, 0, in.tokens * kPanelRows * sizeof(float));
    in.tokens == 1 ? run<true>(format, panel, in, sums) : run<false>(format, panel, in, sums);
  }
};

}  // namespace lockstep::cpu
