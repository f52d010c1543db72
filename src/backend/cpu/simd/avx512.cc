#include <immintrin.h>

#include "backend/cpu/simd/table.h"

namespace lockstep::cpu {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));

  static constexpr int kFloatTokens = 8;
  static constexpr int kDotVectors = 2;
  static constexpr int kDotTokens = 3;
  static constexpr int kPairRows = 12;
  static constexpr int kLargestUnsigned = 255;
  static constexpr int run_length(int /*largest_byte*/) { return 1; }

  template <int kRun, bool kSigned>
  static Ints add_products(Ints sum, const Words* weights, const int8_t* activations) {
    int32_t four = 0;
    memcpy(&four, activations, sizeof(four));
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(*weights), _mm512_set1_epi32(four)));
  }

  static Words add_pair_products(Words sum, Words left, Words right) {
    return Words(_mm512_dpwssd_epi32(__m512i(sum), __m512i(left), __m512i(right)));
  }

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static __m128i load_16(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
  static __m256i load_32(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

  static Words look_up(const uint8_t* table, Words codes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16(table)), __m512i(codes)));
  }
  static Ints widen_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load_16(from))); }
  static Words widen_byte_pairs(const void* from) { return Words(_mm512_cvtepi8_epi16(load_32(from))); }
  static Words widen_shorts(const void* from) { return Words(_mm512_cvtepu16_epi32(load_32(from))); }
  static Floats widen_f16(const void* from) { return _mm512_cvtph_ps(load_32(from)); }
  static Floats widen_e4m3(const void* from) {
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16(from)), 7);
    return _mm512_cvtph_ps(moved & _mm256_set1_epi16(~0x4000));
  }

  static void narrow_to_bytes(Ints values, void* to) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(values)));
  }
  static void narrow_to_shorts(Ints values, void* to) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(values)));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = make_kernels<Avx512>("AVX-512");

}  // namespace lockstep::cpu
