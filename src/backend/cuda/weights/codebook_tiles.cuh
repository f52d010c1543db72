// The weight tiles of the IQ1, IQ2 and IQ3 types, whose runs of values are entries of a codebook. Each lane of a quad
// looks up a quarter of the quad's entries. `load` and `expand` may be given a copy of the codebook; otherwise they
// read it through L1, since most kernels have no shared memory to spare.
#pragma once

#include "backend/cuda/weights/low_bit_tiles.cuh"
#include "formats/blocks_grid.h"

namespace lockstep::cuda {

// Unlike __byte_perm, a selector with its fourth bit set gives eight copies of the byte's sign.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

__device__ inline uint32_t index_in(uint32_t low, uint32_t high, int byte) {
  return permute_bytes(low, high, 0xcc40 + 0x11 * byte);
}

// A codebook with a word for each entry. A run of eight has a digit in each nibble, and a run of four a magnitude in
// each byte, multiplied by kGain, which leaves its top bit clear.
template <class Block>
struct Codebook {
  static constexpr int kEntries = Block::kGrid.size();
  static constexpr int kGain = 8 * Block::level(7) < 128 ? 8 : 2;
  alignas(128) uint32_t words[kEntries] = {};

  constexpr Codebook() {
    for (int entry = 0; entry < kEntries; ++entry) {
      for (int i = 0; i < Block::kRun; ++i) {
        const int digit = Block::digit(entry, i);
        words[entry] |= Block::kRun == 8 ? digit << 4 * i : kGain * Block::level(digit) << 8 * i;
      }
    }
  }
};

template <class Block>
__device__ const Codebook<Block> kCodebook{};

template <class Block>
struct GlobalCodebook {
  // The index is one byte of `low`, under the same byte of `high`.
  __device__ uint32_t look_up(uint32_t low, uint32_t high, int byte) const {
    return __ldg(kCodebook<Block>.words + index_in(low, high, byte));
  }
};

// The IQ1 and IQ2 types, whose entries are runs of eight. Lane t looks up the four runs of its *quarter*: row g + 8 (t
// % 2), from column 32 (t / 2) on. Byte t of an entry has the two digits that lane t needs, so the quad transposes the
// bytes. Under their signs, the digits then select from eight levels. The first plane has the low bytes of the indices,
// the last the F16 scales, and `Fields` knows those between.
template <DType kType, class FieldsOfType>
struct RunsOfEightTile {
  using Block = Traits<kType>;
  using Fields = FieldsOfType;
  static constexpr int kBytes = 128 + Fields::kBytes + 32;
  static constexpr int kGroups = kTileCols / Block::kGroup;
  uint32_t codes[4];  // for each run, byte j has the lane's two codes in quarter j
  uint32_t scales[kGroups];

  template <class Book = GlobalCodebook<Block>>
  __device__ void load(const uint8_t* tile, int lane, Book book = {}) {
    const uint32_t low = load_field<uint32_t>(tile, lane);
    const Fields fields(tile + 128, lane);
    const uint32_t high = fields.high_bytes();
    const uint32_t signs = fields.signs();
#pragma unroll
    for (int run = 0; run < 4; run += 2) {
      uint32_t digits = book.look_up(low, high, run) + 4 * book.look_up(low, high, run + 1);
      digits = __byte_perm(digits, __shfl_xor_sync(kFullWarp, digits, 1), lane % 2 == 0 ? 0x6240 : 0x3715);
      digits = __byte_perm(digits, __shfl_xor_sync(kFullWarp, digits, 2), lane % 4 < 2 ? 0x5410 : 0x3276);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t sign = (signs >> i & 0x55555555) << (2 - run);
        codes[run + i] = select_bits(0x33333333, digits >> 2 * i, sign);
      }
    }
    load_scales(tile, lane, fields);
  }

  // Half of each scale, because the levels come doubled.
  __device__ void load_scales(const uint8_t* tile, int lane, const Fields& fields) {
    const auto factor = [](uint32_t code) { return fmaf(static_cast<float>(code), kUnit, kUnit / 2); };
    const uint32_t own = two_level_scales(load_field<uint32_t>(tile + kBytes - 32, lane / 4),
                                          factor(fields.scale_code(0)), factor(fields.scale_code(1)));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) scales[group] = from_quad_lane(own, group * 4 / kGroups);
  }

  __device__ uint32_t dependency() const { return codes[0] | scales[0]; }

  __device__ void expand(int step, uint32_t (&fragment)[4]) const {
    // threadIdx.z is 0. It keeps these in a register, where ptxas would load a constant again for each use.
    const uint32_t low_levels = kLowLevels + threadIdx.z;
    const uint32_t scale = scales[step * kGroups / 4];
    const uint32_t offset = as_bits(__hmul2_rn(as_pair(scale), as_pair(kPairOfMinus256)));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const uint32_t bytes = permute_bytes(low_levels, kHighLevels, codes[step % 2 * 2 + r / 2] >> step / 2 * 16);
      const uint32_t shifted = __byte_perm(bytes, 0x43, r % 2 == 0 ? 0x4140 : 0x4342);
      fragment[r] = as_bits(__hfma2(as_pair(shifted), for_row_of(r, scale), for_row_of(r, offset)));
    }
  }

  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
    // Value i of a run of one of the quad's quarters.
    const auto in_quarter = [&](int quarter, int run, int i) {
      return read(lane / 4 + 8 * (quarter % 2), 32 * (quarter / 2) + 8 * run + i);
    };
    uint32_t low = 0;
    for (int run = 0; run < 4; ++run) low |= (in_quarter(lane % 4, run, 0).entry & 255) << 8 * run;
    store_field<uint32_t>(tile, lane, low);
    const StepStart start(lane, read);
    Fields::pack(tile + 128, lane, in_quarter, start.upper.scale_code / 2 | start.lower.scale_code / 2 << 4);
    if (lane % 4 == 0) store_field<uint32_t>(tile + kBytes - 32, lane / 4, start.block_scales());
  }

 private:
  static constexpr float kUnit = Block::kScaleUnit;
  static constexpr uint32_t kPairOfMinus256 = 0xc380c380;

  // The low bytes of the BF16 256 + 2 * level, whose high byte is always 0x43.
  static constexpr auto kLevelBytes = [](int first) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) {
      const int level = Block::level(first + i);
      bytes |= static_cast<uint32_t>(128 + (level < 0 ? 2 * level : level)) << 8 * i;
    }
    return bytes;
  };
  static constexpr uint32_t kLowLevels = kLevelBytes(0), kHighLevels = kLevelBytes(4);
};

// A lane's signs are a word in which bit (8 quarter + 4 half + run) belongs to its value `half` of that run.
// `sign_of(quarter, run, i)` gives that of value i.
template <class SignOf>
__device__ uint32_t pack_signs(int lane, SignOf sign_of) {
  uint32_t signs = 0;
#pragma unroll 1
  for (int bit = 0; bit < 32; ++bit) signs |= sign_of(bit / 8, bit % 4, lane % 4 * 2 + bit / 4 % 2) << bit;
  return signs;
}

// Eight signs of even parity are stored as bits y, with sign i = y[i] ^ y[i + 1 mod 8]. Inverting all of y changes no
// sign, so y[anchor] is free to hold a bit of something else.
struct ParitySigns {
  uint32_t own;
  uint32_t next;

  __device__ ParitySigns(const uint8_t* plane, int lane)
      : own(load_field<uint32_t>(plane, lane)), next(load_field<uint32_t>(plane, lane / 4 * 4 + (lane + 1) % 4)) {}
  __device__ uint32_t signs() const { return own ^ select_bits(0x0f0f0f0f, own >> 4, next << 4); }

  template <class InQuarter>
  __device__ static uint32_t bit(InQuarter in_quarter, int quarter, int run, int i, int anchor, uint32_t at_anchor) {
    for (int at = anchor; at != i; at = (at + 1) % 8) at_anchor ^= in_quarter(quarter, run, at).code;
    return at_anchor;
  }
};

// IQ2_XXS: [signs]. The free bits of a quarter are its scale, and lie with the quad's first lane.
struct Iq2XxsFields : ParitySigns {
  static constexpr int kBytes = 128;
  uint32_t scale_bytes;

  __device__ Iq2XxsFields(const uint8_t* planes, int lane)
      : ParitySigns(planes, lane), scale_bytes(load_field<uint16_t>(planes, lane / 4 * 8 + lane % 4 / 2)) {}
  __device__ uint32_t high_bytes() const { return 0; }
  __device__ uint32_t scale_code(int row) const { return scale_bytes >> 8 * row & 15; }

  template <class InQuarter>
  __device__ static void pack(uint8_t* planes, int lane, InQuarter in_quarter, uint32_t /*step_scales*/) {
    store_field<uint32_t>(planes, lane, pack_signs(lane, [&](int quarter, int run, int i) {
                            return bit(in_quarter, quarter, run, i, 0,
                                       in_quarter(quarter, 0, 0).scale_code >> (run + 1) & 1);
                          }));
  }
};

// IQ2_XS: [signs | for each lane, two nibbles of scales]. A run's free bit is the ninth of its index, and lies with the
// lane that looks it up.
struct Iq2XsFields : ParitySigns {
  static constexpr int kBytes = 160;
  uint32_t ninth_bits;
  uint32_t scale_nibbles;

  __device__ Iq2XsFields(const uint8_t* planes, int lane)
      : ParitySigns(planes, lane), ninth_bits(own >> lane % 4 * 8), scale_nibbles(planes[128 + lane]) {}
  __device__ uint32_t high_bytes() const { return (ninth_bits & 15) * 0x00204081 & 0x01010101; }
  __device__ uint32_t scale_code(int row) const { return scale_nibbles >> 4 * row & 15; }

  template <class InQuarter>
  __device__ static void pack(uint8_t* planes, int lane, InQuarter in_quarter, uint32_t step_scales) {
    store_field<uint32_t>(planes, lane, pack_signs(lane, [&](int quarter, int run, int i) {
                            return bit(in_quarter, quarter, run, i, 2 * quarter,
                                       in_quarter(quarter, run, 0).entry >> 8);
                          }));
    store_field<uint8_t>(planes + 128, lane, step_scales);
  }
};

// IQ2_S: [signs | for each lane, two nibbles of scales under four high pairs of indices]
struct Iq2SFields {
  static constexpr int kBytes = 192;
  uint32_t own_signs;
  uint32_t rest;

  __device__ Iq2SFields(const uint8_t* planes, int lane)
      : own_signs(load_field<uint32_t>(planes, lane)), rest(load_field<uint16_t>(planes + 128, lane)) {}
  __device__ uint32_t signs() const { return own_signs; }
  __device__ uint32_t high_bytes() const { return ((rest >> 8) * 0x1001 & 0x000f000f) * 0x41 & 0x03030303; }
  __device__ uint32_t scale_code(int row) const { return rest >> 4 * row & 15; }

  template <class InQuarter>
  __device__ static void pack(uint8_t* planes, int lane, InQuarter in_quarter, uint32_t step_scales) {
    const auto sign_of = [&](int quarter, int run, int i) { return in_quarter(quarter, run, i).code; };
    store_field<uint32_t>(planes, lane, pack_signs(lane, sign_of));
    for (int run = 0; run < 4; ++run) step_scales |= (in_quarter(lane % 4, run, 0).entry & 0x300) << 2 * run;
    store_field<uint16_t>(planes + 128, lane, step_scales);
  }
};

// [for each lane, 16 bits: the 4 x 3 high bits of its indices, under a nibble]. In IQ1_S that has the quarter's scale
// under its shift. In IQ1_M it has the four runs' shifts, and a plane with two nibbles of scales for each lane follows.
template <bool kIsFine>
struct Iq1Fields {
  static constexpr int kBytes = kIsFine ? 96 : 64;
  uint2 quad;
  uint32_t own;
  uint32_t scale_bits;

  __device__ Iq1Fields(const uint8_t* planes, int lane) : quad(load_field<uint2>(planes, lane / 4)) {
    own = __byte_perm(quad.x, quad.y, 0x10 + 0x22 * (lane % 4));
    scale_bits = kIsFine ? planes[64 + lane] : (lane % 4 < 2 ? quad.x : quad.y) >> 12;
  }
  __device__ uint32_t signs() const {
    if constexpr (kIsFine) return (__byte_perm(quad.x, quad.y, 0x7531) >> 4 & 0x0f0f0f0f) * 0x11;
    return permute_bytes(quad.x, quad.y, 0xfdb9);
  }
  __device__ uint32_t high_bytes() const {
    const uint32_t halves = mask_and_set(own << 10, 0x003f0000, own & 0x3f);
    return (halves | halves << 5) & 0x07070707;
  }
  __device__ uint32_t scale_code(int row) const { return scale_bits >> (kIsFine ? 4 : 16) * row & 7; }

  template <class InQuarter>
  __device__ static void pack(uint8_t* planes, int lane, InQuarter in_quarter, uint32_t step_scales) {
    uint32_t bits = 0;
    for (int run = 0; run < 4; ++run) {
      const Element element = in_quarter(lane % 4, run, 0);
      bits |= element.entry >> 8 << 3 * run;
      bits |= kIsFine ? element.code << (12 + run) : (element.scale_code / 2 | element.code << 3) << 12;
    }
    store_field<uint16_t>(planes, lane, bits);
    if constexpr (kIsFine) store_field<uint8_t>(planes + 64, lane, step_scales);
  }
};

// The IQ3 types, whose entries are runs of four:
//   [for each lane, 8 low bytes of indices | signs | for each quad, four BF16 scales | for each lane, 8 ninth bits]
// Lanes t and t ^ 1 need halves of the same runs. The even one looks up those of row g, the odd one those of row g + 8.
// A magnitude's byte is a subnormal BF16 as it stands, so the scales carry 2^133, less kMiniFloatGain.
template <DType kType>
struct RunsOfFourTile {
  using Block = Traits<kType>;
  static constexpr bool kHasNinthBits = Codebook<Block>::kEntries > 256;
  static constexpr int kBytes = kHasNinthBits ? 480 : 448;
  Words<2> low;
  uint32_t signs;  // pair p has bit 15 - p of each half
  Words<2> scales;
  uint32_t ninth_bits;

  __device__ void load(const uint8_t* tile, int lane) {
    low.load(tile, lane, 32);
    signs = load_field<uint32_t>(tile + 256, lane);
    scales.load(tile + 384, lane / 4, 8);
    ninth_bits = kHasNinthBits ? tile[448 + lane] : 0;
  }

  __device__ uint32_t dependency() const { return low.dependency() | signs | scales.dependency() | ninth_bits; }

  template <class Book = GlobalCodebook<Block>>
  __device__ void expand(int step, uint32_t (&fragment)[4], Book book = {}) const {
    const bool is_odd = threadIdx.x % 2 != 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int run = 2 * step + half;
      const uint32_t high = (ninth_bits >> run / 4 * 4 & 15) * 0x00204081 & 0x01010101;
      const uint32_t own = book.look_up(low.word[run / 4], high, run % 4);
      const uint32_t other = __shfl_xor_sync(kFullWarp, own, 1);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint32_t selectors = row == 0 ? (is_odd ? 0x8786 : 0x8180) : (is_odd ? 0x8382 : 0x8584);
        const uint32_t levels =
            mask_and_set(signs << (2 * run + row), 0x80008000, permute_bytes(own, other, selectors));
        fragment[2 * half + row] = as_bits(__hmul2_rn(as_pair(levels), for_row_of(row, scales.word[step / 2])));
      }
    }
  }

  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
    constexpr float kFactor = Block::kScaleUnit * 0x1p113F / Codebook<Block>::kGain;
    static_assert(kMiniFloatGain == 0x1p20F);
    RunsOfFourTile share{};
    for_own_elements(lane, read, [&](int pair, int half, const Element& element) {
      share.signs |= element.code << (16 * half + 15 - pair);
      const float scale = element.scale * static_cast<float>(element.scale_code) * kFactor;
      share.scales.word[pair / 8] |= uint32_t{round_to_bf16(scale)} << 16 * (pair % 2);
      if (pair % 2 != lane % 2) return;
      share.low.word[pair / 8] |= (element.entry & 255) << pair / 2 % 4 * 8;
      share.ninth_bits |= element.entry >> 8 << pair / 2;
    });
    share.low.store(tile, lane, 32);
    store_field<uint32_t>(tile + 256, lane, share.signs);
    if (lane % 4 == 0) share.scales.store(tile + 384, lane / 4, 8);
    if constexpr (kHasNinthBits) store_field<uint8_t>(tile + 448, lane, share.ninth_bits);
  }
};

}  // namespace lockstep::cuda
