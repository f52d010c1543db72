// The weight tile of each packing: how a warp writes one, and how it expands one into BF16 A operands of the MMA.
//
// A tile is 16 rows by 64 columns, which is four k16 steps. Lane 4g + t holds 16 pairs of adjacent columns, and each
// expands to one register. Pairs 4s to 4s + 3 are the operand of step s:
//                  columns 16s + 2t, +1    columns 16s + 8 + 2t, +1
//   row g          pair 4s                 pair 4s + 2
//   row g + 8      pair 4s + 1             pair 4s + 3
// In memory a tile is its codes, as [plane][lane][up to 16 bytes], and then its scales, as [g][words of both rows].
// Codes lie so that shifts and masks expand a pair at once: its first column is in the low half of a word, and its
// second at the same place in the high half. The drawings below show one half, high bit first.
// The types under four bits have layouts of their own, in low_bit_tiles.cuh and codebook_tiles.cuh.
#pragma once

#include <type_traits>

#include "backend/cuda/weights/codebook_tiles.cuh"
#include "backend/cuda/weights/low_bit_tiles.cuh"
#include "backend/cuda/weights/tile_words.cuh"

namespace lockstep::cuda {

inline constexpr uint32_t kPairOf128 = 0x43004300;  // BF16 128, whose seven mantissa bits then hold an integer

// Codes that fill one plane or more, with nothing beside them.
template <int kWords>
struct PlainCodes : Words<kWords> {
  static constexpr int kBytes = kWords * 128;
  __device__ void load(const uint8_t* from, int lane) { Words<kWords>::load(from, lane, 32); }
  __device__ void store(uint8_t* to, int lane) const { Words<kWords>::store(to, lane, 32); }
};

// A lane's codes of each kind and width. A packing that has none here does not compile.
template <CodeKind kKind, int kBits>
struct TileCodes;

template <>
struct TileCodes<CodeKind::kFloat, 16> : PlainCodes<16> {
  __device__ void put(int pair, int half, uint32_t code) { word[pair] |= code << 16 * half; }
  __device__ __nv_bfloat162 get(int pair) const { return as_pair(word[pair]); }
};

struct ByteCodes : PlainCodes<8> {
  __device__ void put(int pair, int half, uint32_t code) { word[pair / 2] |= code << (16 * half + 8 * (pair % 2)); }
};

// Bytes 0 and 2 as signed integers: 128 + the low seven bits, less 128 or, when the sign is set, 256.
__device__ inline __nv_bfloat162 signed_bytes(uint32_t bytes) {
  return __hsub2(as_pair(mask_and_set(bytes, 0x007f007f, kPairOf128)),
                 as_pair(mask_and_set(bytes, 0x00800080, kPairOf128)));
}

template <>
struct TileCodes<CodeKind::kSigned, 8> : ByteCodes {
  __device__ __nv_bfloat162 get(int pair) const { return signed_bytes(word[pair / 2] >> 8 * (pair % 2)); }
};

// An E4M3 code moves into the low exponent bits of a BF16, where it is worth its value times 2^-120:
//   s eeee mmm  ->  s 0000eeee mmm0000
template <>
struct TileCodes<CodeKind::kFloat, 8> : ByteCodes {
  __device__ __nv_bfloat162 get(int pair) const {
    const uint32_t high_bytes = word[pair / 2] << 8 * (1 - pair % 2);
    return as_pair(mask_and_set(high_bytes >> 4, 0x07f007f0, high_bytes & 0x80008000));
  }
};

// An E2M1 code, s e f m, moves to s 000000ef m000000, where it is worth its value times 2^-126. Four pairs interleave:
//   s0 f3 m3 s1 s3 e3 s2 e0 f0 m0 e1 f1 m1 e2 f2 m2
// Pairs 0 to 2 need one shift and one mask. Pair 3 fills the gaps, and one multiplication gathers it, because the three
// shifted copies that it adds never overlap.
template <>
struct TileCodes<CodeKind::kE2m1, 4> : PlainCodes<4> {
  __device__ void put(int pair, int half, uint32_t code) {
    const uint32_t placed = (code & 8) << 12 | (code & 7) << 6;
    const uint32_t scattered = (placed & 0x8000) >> 4 | (placed & 0x0100) << 2 | (placed & 0x00c0) << 7;
    word[pair / 4] |= (pair % 4 < 3 ? placed >> 3 * (pair % 4) : scattered) << 16 * half;
  }
  __device__ __nv_bfloat162 get(int pair) const {
    const uint32_t codes = word[pair / 4];
    if (pair % 4 < 3) return as_pair(codes << 3 * (pair % 4) & 0x81c081c0);
    return as_pair((codes >> 8 & 0x006c006c) * 0x1042 & 0x81c081c0);
  }
};

// Indexes into the 16 signed bytes that IQ4_NL and IQ4_XS share. Here a half holds two whole pairs, so that it can be
// the selector of a byte permute: two look up the low three bits, and a third chooses between them by the fourth.
template <>
struct TileCodes<CodeKind::kCodebook, 4> : PlainCodes<4> {
  __device__ void put(int pair, int half, uint32_t code) {
    word[pair / 4] |= code << 4 * (pair % 4 / 2 * 4 + 2 * half + pair % 2);
  }
  __device__ __nv_bfloat162 get(int pair) const {
    const uint32_t four = word[pair / 4] >> 16 * (pair % 4 / 2);
    const uint32_t negative = __byte_perm(0xbfad9881, 0xf6eaddcf, four & 0x7777);
    const uint32_t positive = __byte_perm(0x26190d01, 0x71594535, four & 0x7777);
    return signed_bytes(__byte_perm(negative, positive, mask_and_set(four >> 1, 0x4444, 0x3210)) >> 8 * (pair % 2));
  }
};

// Integers centred on 2^(kBits - 1). Each is set into the mantissa of a BF16 128, and 128 + the centre is subtracted.
//   low plane   3333 2222 1111 0000        the low nibbles of four pairs
//   high plane  77 66 55 44 33 22 11 00    for 6 bits; for 5 bits, one bit of each of the 16 pairs
template <int kBits>
struct TileCodes<CodeKind::kCentred, kBits> {
  static_assert(kBits >= 4 && kBits <= 6);
  static constexpr int kHighBits = kBits - 4;
  static constexpr int kBytes = kBits * 128;
  Words<4> low;
  Words<kHighBits == 0 ? 1 : kHighBits> high;

  __device__ void load(const uint8_t* from, int lane) {
    low.load(from, lane, 32);
    if constexpr (kHighBits > 0) high.load(from + 512, lane, 32);
  }
  __device__ uint32_t dependency() const { return low.dependency() | (kHighBits > 0 ? high.dependency() : 0); }
  __device__ void store(uint8_t* to, int lane) const {
    low.store(to, lane, 32);
    if constexpr (kHighBits > 0) high.store(to + 512, lane, 32);
  }
  __device__ void put(int pair, int half, uint32_t code) {
    low.word[pair / 4] |= (code & 15) << (16 * half + 4 * (pair % 4));
    high.word[pair * kHighBits / 16] |= code >> 4 << (16 * half + pair * kHighBits % 16);
  }
  __device__ __nv_bfloat162 get(int pair) const {
    uint32_t bits = mask_and_set(low.word[pair / 4] >> 4 * (pair % 4), 0x000f000f, kPairOf128);
    if constexpr (kHighBits > 0) {
      const uint32_t above = high.word[pair * kHighBits / 16];
      const int at = pair * kHighBits % 16;
      bits = mask_and_set(at < 4 ? above << (4 - at) : above >> (at - 4), ((1 << kBits) - 16) * 0x10001, bits);
    }
    return __hsub2(as_pair(bits), as_pair(kPairOf128 + (1 << (kBits - 1)) * 0x10001));
  }
};

struct NoScales {
  static constexpr int kBytes = 0;
  __device__ void load(const uint8_t*, int) {}
  __device__ uint32_t dependency() const { return 0; }
  __device__ void store(uint8_t*, int) const {}
  __device__ void put(int, const Element&) {}
  __device__ __nv_bfloat162 apply(int, __nv_bfloat162 levels) const { return levels; }
};

template <int kWords>
struct RowScales : Words<kWords> {
  static constexpr int kBytes = kWords * 32;
  __device__ void load(const uint8_t* from, int lane) { Words<kWords>::load(from, lane / 4, 8); }
  __device__ void store(uint8_t* to, int lane) const {
    if (lane % 4 == 0) Words<kWords>::store(to, lane / 4, 8);
  }
};

template <int kGroup, bool kHasOffset>
struct Bf16Scales : RowScales<kTileCols / kGroup*(kHasOffset ? 2 : 1)> {
  static constexpr int kGroups = kTileCols / kGroup;
  __device__ void put(int pair, const Element& element) {
    const int group = pair / 4 * 16 / kGroup;
    this->word[group] |= uint32_t{round_to_bf16(element.scale)} << 16 * (pair % 2);
    if constexpr (kHasOffset) this->word[kGroups + group] |= uint32_t{round_to_bf16(element.offset)} << 16 * (pair % 2);
  }
  __device__ __nv_bfloat162 apply(int pair, __nv_bfloat162 levels) const {
    const int group = pair / 4 * 16 / kGroup;
    const __nv_bfloat162 scale = for_row_of(pair, this->word[group]);
    if constexpr (kHasOffset) return __hfma2(levels, scale, for_row_of(pair, this->word[kGroups + group]));
    return __hmul2_rn(levels, scale);
  }
};

// An E4M3 scale times 2^106 is the BF16 0111 xxxxxxxx 0000, with no subnormals to decode. A word holds the bytes x of
// two steps, placed so that a rotation by 0 or 8 and a mask expand both rows:
//   bits 4-11: row g, even step    12-19: row g, odd    20-27: row g + 8, even    28-31 and 0-3: row g + 8, odd
struct Nvfp4Scales : RowScales<2> {
  __device__ void put(int pair, const Element& element) {
    const uint32_t byte = round_to_bf16(element.scale * 0x1p106F) >> 4 & 0xff;
    word[pair / 8] |= __funnelshift_l(byte, byte, 4 + 16 * (pair % 2) + 8 * (pair / 4 % 2));
  }
  __device__ __nv_bfloat162 apply(int pair, __nv_bfloat162 levels) const {
    const uint32_t placed = __funnelshift_r(word[pair / 8], word[pair / 8], 8 * (pair / 4 % 2));
    return __hmul2_rn(levels, for_row_of(pair, mask_and_set(placed, 0x0ff00ff0, 0x70007000)));
  }
};

// A power of two times 2^106 is its BF16 exponent alone. A word has a byte for each half of row g, then of row g + 8.
struct Mxfp4Scales : RowScales<1> {
  __device__ void put(int pair, const Element& element) {
    word[0] |= __float_as_uint(element.scale * 0x1p106F) >> 23 << (16 * (pair % 2) + 8 * (pair / 8));
  }
  __device__ __nv_bfloat162 apply(int pair, __nv_bfloat162 levels) const {
    return __hmul2_rn(levels, for_row_of(pair, (pair < 8 ? word[0] << 7 : word[0] >> 1) & 0x7f807f80));
  }
};

// A plane of codes, then one of scales.
template <Packing kPacking>
struct ScaledCodesTile {
  using Layout = PackingTraits<kPacking>;
  using Codes = TileCodes<Layout::kCodes, Layout::kBits>;
  using ByteScales = std::conditional_t<kPacking == Packing::kMxfp4, Mxfp4Scales, Nvfp4Scales>;
  using Scales = std::conditional_t<Layout::kGroup == 0, NoScales,
                                    std::conditional_t<Layout::kCodes == CodeKind::kE2m1, ByteScales,
                                                       Bf16Scales<Layout::kGroup, Layout::kHasOffset>>>;
  static constexpr int kBytes = Codes::kBytes + Scales::kBytes;
  Codes codes;
  Scales scales;

  __device__ void load(const uint8_t* tile, int lane) {
    codes.load(tile, lane);
    scales.load(tile + Codes::kBytes, lane);
  }

  __device__ uint32_t dependency() const { return codes.dependency() | scales.dependency(); }

  __device__ void expand(int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) fragment[r] = as_bits(scales.apply(4 * step + r, codes.get(4 * step + r)));
  }

  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
    ScaledCodesTile share{};
    for_own_elements(lane, read, [&](int pair, int half, const Element& element) {
      share.codes.put(pair, half, element.code);
      share.scales.put(pair, element);
    });
    share.codes.store(tile, lane);
    share.scales.store(tile + Codes::kBytes, lane);
  }
};

// One lane's share of a weight tile. Whole quads call these together:
//   load(tile, lane)        reads it from any memory; stray bytes do no harm, and zeros give weights of zero
//   dependency()            for barrier_arrive_after: a word that depends on every load
//   expand(step, fragment)  gives the A operand of a k16 step
//   pack(tile, lane, read)  writes it; `read(row, column)` gives an Element
template <Packing kPackingOf, class Tile = ScaledCodesTile<kPackingOf>>
struct WeightTileOf : Tile {
  using Layout = PackingTraits<kPackingOf>;
  static constexpr Packing kPacking = kPackingOf;
  static_assert(Tile::kBytes == Layout::kBytes);

  // Adds the tile times eight tokens in shared memory. Lane l passes the address of column 8 (l / 8) of token l % 8.
  __device__ void multiply(uint32_t inputs, float (&sums)[4]) const {
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      uint32_t tokens[4];
      load_matrices(tokens, inputs + 32 * step);
      uint32_t weights[2][4];
      this->expand(step, weights[0]);
      this->expand(step + 1, weights[1]);
      mma_bf16(sums, weights[0], tokens[0], tokens[1]);
      mma_bf16(sums, weights[1], tokens[2], tokens[3]);
    }
  }
};

// Calls `visit` with an instance of the packing's weight tile type. The native packings have none.
// It is a switch because nvcc makes a generated chain of tests a linear search, inside the decode kernels.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
#pragma nv_exec_check_disable
template <class Visit>
__host__ __device__ __forceinline__ auto visit_weight_tile(Packing packing, Visit visit) {
  using enum Packing;
  switch (packing) {
    case kFp8:
      return visit(WeightTileOf<kFp8>{});
    case kNvfp4:
      return visit(WeightTileOf<kNvfp4>{});
    case kInt4:
      return visit(WeightTileOf<kInt4>{});
    case kInt4Offset:
      return visit(WeightTileOf<kInt4Offset>{});
    case kMxfp4:
      return visit(WeightTileOf<kMxfp4>{});
    case kInt5Offset:
      return visit(WeightTileOf<kInt5Offset>{});
    case kInt6Fine:
      return visit(WeightTileOf<kInt6Fine>{});
    case kInt8:
      return visit(WeightTileOf<kInt8>{});
    case kCodebook4:
      return visit(WeightTileOf<kCodebook4>{});
    case kQ2_K:
      return visit(WeightTileOf<kQ2_K, Q2kTile>{});
    case kQ3_K:
      return visit(WeightTileOf<kQ3_K, Q3kTile>{});
    case kIQ1_S:
      return visit(WeightTileOf<kIQ1_S, RunsOfEightTile<DType::kIQ1_S, Iq1Fields<false>>>{});
    case kIQ1_M:
      return visit(WeightTileOf<kIQ1_M, RunsOfEightTile<DType::kIQ1_M, Iq1Fields<true>>>{});
    case kIQ2_XXS:
      return visit(WeightTileOf<kIQ2_XXS, RunsOfEightTile<DType::kIQ2_XXS, Iq2XxsFields>>{});
    case kIQ2_XS:
      return visit(WeightTileOf<kIQ2_XS, RunsOfEightTile<DType::kIQ2_XS, Iq2XsFields>>{});
    case kIQ2_S:
      return visit(WeightTileOf<kIQ2_S, RunsOfEightTile<DType::kIQ2_S, Iq2SFields>>{});
    case kIQ3_XXS:
      return visit(WeightTileOf<kIQ3_XXS, RunsOfFourTile<DType::kIQ3_XXS>>{});
    case kIQ3_S:
      return visit(WeightTileOf<kIQ3_S, RunsOfFourTile<DType::kIQ3_S>>{});
    case kBf16:
    case kNativeFp8:
    case kNativeNvfp4:
      break;
  }
  return visit(WeightTileOf<kBf16>{});
}
#pragma GCC diagnostic pop

// The same for a packing that is known to be in `kPackings`. The others leave no code.
template <PackingSet kPackings, class Visit>
__device__ __forceinline__ void visit_weight_tile_in(Packing packing, Visit visit) {
  visit_weight_tile(
      packing, [&]<class WeightTile>(WeightTile tile) __attribute__((always_inline)) {
        if constexpr (includes(kPackings, only(WeightTile::kPacking))) {
          visit(tile);
        } else {
          __builtin_unreachable();
        }
      });
}

}  // namespace lockstep::cuda
