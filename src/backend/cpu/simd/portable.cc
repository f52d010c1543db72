// SSE2, which every x86-64 processor has.

#include <emmintrin.h>

#include <cmath>

#include "backend/cpu/simd/table.h"

namespace lockstep::cpu {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));

  static constexpr int kFloatTokens = 2;
  static constexpr int kDotVectors = 1;
  static constexpr int kDotTokens = 1;
  static constexpr int kPairRows = 4;
  static constexpr int kLargestUnsigned = 255;
  static constexpr int run_length(int /*largest_byte*/) { return 1; }

  template <int kRun, bool kSigned>
  static Ints add_products(Ints sum, const Words* weights, const int8_t* activations) {
    const __m128i x = _mm_shuffle_epi32(_mm_loadu_si32(activations), 0);
    const __m128i even = _mm_madd_epi16(__m128i(*weights & 0x00FF00FFU), _mm_srai_epi16(_mm_slli_epi16(x, 8), 8));
    const __m128i odd = _mm_madd_epi16(_mm_srli_epi16(__m128i(*weights), 8), _mm_srai_epi16(x, 8));
    return sum + Ints(even) + Ints(odd);
  }

  static Words add_pair_products(Words sum, Words left, Words right) {
    return sum + Words(_mm_madd_epi16(__m128i(left), __m128i(right)));
  }

  [[gnu::noinline, gnu::cold]] static Floats library_fma(Floats a, Floats b, Floats c) {
    for (int i = 0; i < 4; ++i) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
  }

  // The product is exact in double. Rounding the sum twice can go wrong only if the double lies halfway between two
  // floats or among the subnormal ones, and those rare cases go to the library.
  [[gnu::noinline]] static Floats fma(Floats a, Floats b, Floats c) {
    const auto lower = [](Floats v) { return Doubles(_mm_cvtps_pd(v)); };
    const auto upper = [](Floats v) { return Doubles(_mm_cvtps_pd(_mm_movehl_ps(v, v))); };
    const Doubles low = lower(a) * lower(b) + lower(c);
    const Doubles high = upper(a) * upper(b) + upper(c);
    const Ints tails = __builtin_shufflevector(Ints(low), Ints(high), 0, 2, 4, 6) & 0x1FFFFFFF;
    const Ints heads = __builtin_shufflevector(Ints(low), Ints(high), 1, 3, 5, 7) & 0x7FFFFFFF;
    const Ints doubtful = (tails == 0x10000000) | ((heads > 0) & (heads < ((1023 - 126) << 20)));
    if (_mm_movemask_epi8(__m128i(doubtful)) != 0) return library_fma(a, b, c);
    return _mm_movelh_ps(_mm_cvtpd_ps(low), _mm_cvtpd_ps(high));
  }

  static Words look_up(const uint8_t* table, Words codes) {
    auto bytes = __builtin_bit_cast(std::array<uint8_t, 16>, codes);
    for (uint8_t& byte : bytes) byte = table[byte];
    return __builtin_bit_cast(Words, bytes);
  }
  static Ints widen_bytes(const void* from) {
    const __m128i bytes = _mm_loadu_si32(from);
    const __m128i doubled = _mm_unpacklo_epi8(bytes, bytes);
    return Ints(_mm_unpacklo_epi16(doubled, doubled)) >> 24;
  }
  static Words widen_byte_pairs(const void* from) {
    const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(from));
    return Words(_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8));
  }
  static Words widen_shorts(const void* from) {
    return Words(_mm_unpacklo_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from)), _mm_setzero_si128()));
  }
  static Floats from_f16(Words codes) {
    const auto magnitude = Ints(codes & 0x7FFFU);
    const Ints wide = (magnitude << 13) + (magnitude >= 0x7C00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
    const Floats value = magnitude < 0x400 ? __builtin_convertvector(magnitude, Floats) * 0x1p-24F : Floats(wide);
    return Floats(Words(value) | ((codes & 0x8000U) << 16));
  }
  static Floats widen_f16(const void* from) { return from_f16(widen_shorts(from)); }
  static Floats widen_e4m3(const void* from) { return from_f16((Words(widen_bytes(from)) << 7) & 0xBFFFU); }

  static void narrow_to_bytes(Ints values, void* to) {
    for (int i = 0; i < 4; ++i) static_cast<int8_t*>(to)[i] = static_cast<int8_t>(values[i]);
  }
  static void narrow_to_shorts(Ints values, void* to) {
    _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi32(__m128i(values), __m128i(values)));
  }
};

}  // namespace

constinit const Kernels kPortableKernels = make_kernels<Portable>("portable");

}  // namespace lockstep::cpu
