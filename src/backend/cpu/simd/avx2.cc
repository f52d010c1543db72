#include <immintrin.h>

#include "backend/cpu/simd/table.h"

namespace lockstep::cpu {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(32)));

  static constexpr int kFloatTokens = 6;
  static constexpr int kDotVectors = 1;
  static constexpr int kDotTokens = 2;
  static constexpr int kPairRows = 6;
  static constexpr int kLargestUnsigned = 127;
  // Pairs of products are summed in 16 bits for as long as they cannot overflow.
  static constexpr int run_length(int largest_byte) { return largest_byte > 127 ? 1 : 128 / (largest_byte + 1); }

  template <int kRun, bool kSigned>
  static Ints add_products(Ints sum, const Words* weights, const int8_t* activations) {
    Shorts pairs{};
    LOCKSTEP_UNROLL
    for (int64_t i = 0; i < kRun; ++i) {
      const auto w = __m256i(weights[i]);
      const __m256i x = _mm256_broadcastd_epi32(_mm_loadu_si32(activations + 4 * i));
      pairs += Shorts(kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                              : _mm256_maddubs_epi16(w, x));
    }
    return sum + Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
  }

  static Words add_pair_products(Words sum, Words left, Words right) {
    return sum + Words(_mm256_madd_epi16(__m256i(left), __m256i(right)));
  }

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static __m128i load_8(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
  static __m128i load_16(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

  static Words look_up(const uint8_t* table, Words codes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(table)), __m256i(codes)));
  }
  static Ints widen_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(load_8(from))); }
  static Words widen_byte_pairs(const void* from) { return Words(_mm256_cvtepi8_epi16(load_16(from))); }
  static Words widen_shorts(const void* from) { return Words(_mm256_cvtepu16_epi32(load_16(from))); }
  static Floats widen_f16(const void* from) { return _mm256_cvtph_ps(load_16(from)); }
  static Floats widen_e4m3(const void* from) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(load_8(from)), 7) & _mm_set1_epi16(~0x4000));
  }

  static void narrow_to_bytes(Ints values, void* to) {
    const auto all = __m256i(values);
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
  }
  static void narrow_to_shorts(Ints values, void* to) {
    const auto all = __m256i(values);
    _mm_storeu_si128(static_cast<__m128i*>(to),
                     _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = make_kernels<Avx2>("AVX2");

}  // namespace lockstep::cpu
