// The weight tiles of Q2_K and Q3_K. Like those of codebook_tiles.cuh, each keeps its file's own codes and two-level
// scales, so that the model stays about as small as the file. tiles.cuh describes the pairs of a tile, and the
// interface.
//
// The four lanes of a quad share rows g and g + 8. Lane t computes the scales of step t, and shuffles pass them on.
#pragma once

#include "backend/cuda/weights/tile_words.cuh"

namespace lockstep::cuda {

// A plane of a tile is one Field for each lane, or for each quad.
template <class Field>
__device__ Field load_field(const uint8_t* plane, int owner) {
  return reinterpret_cast<const Field*>(plane)[owner];
}

template <class Field>
__device__ void store_field(uint8_t* plane, int owner, uint32_t value) {
  reinterpret_cast<Field*>(plane)[owner] = static_cast<Field>(value);
}

__device__ inline uint32_t from_quad_lane(uint32_t value, int t) { return __shfl_sync(kFullWarp, value, t, 4); }

// The elements at the start of the lane's step, in rows g and g + 8.
struct StepStart {
  Element upper;
  Element lower;

  template <class Read>
  __device__ StepStart(int lane, Read read)
      : upper(read(lane / 4, lane % 4 * 16)), lower(read(lane / 4 + 8, lane % 4 * 16)) {}
  __device__ uint32_t block_scales() const { return pack_f16(upper.scale, lower.scale); }
};

// Both rows' scales, from the F16 of their blocks and the integers of their groups, rounded once.
__device__ inline uint32_t two_level_scales(uint32_t block_scales, float upper, float lower) {
  const float2 both = unpack_f16(block_scales);
  return pack_bf16(both.x * upper, both.y * lower);
}

__device__ inline uint32_t scaled_pair(uint32_t pair, float power_of_two) {
  return multiply_bf16(pair, (__float_as_uint(power_of_two) >> 16) * 0x10001);
}

// Q2_K: [256 bytes of codes | for each lane, the two rows' bytes of scale and minimum | for each quad, four F16]
// A half has the signs of eight pairs' levels, above a bit for each that chooses 1.5 or 0.5. One shift puts both bits
// into a BF16 worth the level times 2^-126.
struct Q2kTile {
  static constexpr int kBytes = 384;
  Words<2> codes;
  uint32_t scales;
  uint32_t offsets;

  __device__ void load(const uint8_t* tile, int lane) {
    codes.load(tile, lane, 32);
    const uint32_t nibbles = load_field<uint16_t>(tile + 256, lane);
    const uint2 blocks = load_field<uint2>(tile + 320, lane / 4);
    const float2 scale_units = unpack_f16(blocks.x);
    const float2 minimum_units = unpack_f16(blocks.y);
    const float upper = scale_units.x * static_cast<float>(nibbles & 15);
    const float lower = scale_units.y * static_cast<float>(nibbles >> 8 & 15);
    const uint32_t centres = pack_bf16(upper * 1.5F - minimum_units.x * static_cast<float>(nibbles >> 4 & 15),
                                       lower * 1.5F - minimum_units.y * static_cast<float>(nibbles >> 12));
    scales = scaled_pair(pack_bf16(upper, lower), 0x1p126F / kMiniFloatGain);
    offsets = scaled_pair(centres, 1 / kMiniFloatGain);
  }

  __device__ uint32_t dependency() const { return codes.dependency() | offsets; }

  __device__ void expand(int step, uint32_t (&fragment)[4]) const {
    const uint32_t scale = from_quad_lane(scales, step);
    const uint32_t offset = from_quad_lane(offsets, step);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const __nv_bfloat162 levels =
          as_pair(mask_and_set(codes.word[step / 2] << (step % 2 * 4 + r), 0x80808080, 0x00400040));
      fragment[r] = as_bits(__hfma2(levels, for_row_of(r, scale), for_row_of(r, offset)));
    }
  }

  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
    Words<2> codes{};
    for_own_elements(lane, read, [&](int pair, int half, const Element& element) {
      const uint32_t placed = (element.code < 2 ? 0x8000 : 0) | (element.code % 3 == 0 ? 0x80 : 0);
      codes.word[pair / 8] |= placed >> pair % 8 << 16 * half;
    });
    codes.store(tile, lane, 32);
    const StepStart start(lane, read);
    const auto nibbles = [](const Element& element) { return element.scale_code | element.minimum_code << 4; };
    store_field<uint16_t>(tile + 256, lane, nibbles(start.upper) | nibbles(start.lower) << 8);
    if (lane % 4 >= 2) return;
    store_field<uint32_t>(tile + 320, lane / 4 * 2 + lane % 4,
                          lane % 4 == 0 ? start.block_scales() : pack_f16(start.upper.offset, start.lower.offset));
  }
};

// Q3_K: [three planes of codes | for each lane, the two rows' signed bytes of scale | for each quad, two F16]
// A half holds the codes of five pairs under one bit of pair 15. They go into the mantissa of a BF16 128 or 16.
struct Q3kTile {
  static constexpr int kBytes = 480;
  uint32_t codes[3];
  uint32_t scales;

  __device__ void load(const uint8_t* tile, int lane) {
#pragma unroll
    for (int i = 0; i < 3; ++i) codes[i] = load_field<uint32_t>(tile + 128 * i, lane);
    const char2 bytes = load_field<char2>(tile + 384, lane);
    scales = two_level_scales(load_field<uint32_t>(tile + 448, lane / 4), bytes.x, bytes.y);
  }

  __device__ uint32_t dependency() const { return codes[0] | codes[1] | codes[2] | scales; }

  __device__ __nv_bfloat162 levels(int pair) const {
    const int place = pair % 5 % 2;
    const uint32_t base = (0x4300 - 0x180 * place) * 0x10001;
    uint32_t bits = base;
    if (pair < 15) {
      bits = mask_and_set(codes[pair / 5] >> pair % 5 / 2 * 6, 0x00070007 << 3 * place, base);
    } else {
#pragma unroll
      for (int i = 0; i < 3; ++i) bits = mask_and_set(codes[i] >> (15 - i), 0x00010001 << i, bits);
    }
    return __hsub2(as_pair(bits), as_pair(base + (0x00040004 << 3 * place)));
  }

  __device__ void expand(int step, uint32_t (&fragment)[4]) const {
    const uint32_t scale = from_quad_lane(scales, step);
#pragma unroll
    for (int r = 0; r < 4; ++r) fragment[r] = as_bits(__hmul2_rn(levels(4 * step + r), for_row_of(r, scale)));
  }

  template <class Read>
  __device__ static void pack(uint8_t* tile, int lane, Read read) {
    uint32_t codes[3] = {};
    for_own_elements(lane, read, [&](int pair, int half, const Element& element) {
      if (pair < 15) codes[pair / 5] |= element.code << (16 * half + 3 * (pair % 5));
      for (int i = 0; pair == 15 && i < 3; ++i) codes[i] |= (element.code >> i & 1) << (16 * half + 15);
    });
    for (int i = 0; i < 3; ++i) store_field<uint32_t>(tile + 128 * i, lane, codes[i]);
    const StepStart start(lane, read);
    store_field<uint16_t>(tile + 384, lane, (start.upper.scale_code & 255) | start.lower.scale_code << 8);
    if (lane % 4 == 0) store_field<uint32_t>(tile + 448, lane / 4, start.block_scales());
  }
};

}  // namespace lockstep::cuda
