// A value head's recurrent state: the steps that advance it by a chunk, and the form in which a slot stores it.
//
// A warp works on S^T for 16 value columns, as tiles of 16 key channels in FP32 accumulators. Outputs read the state
// only as an FP16 operand, and the rest of its bits matter only when a complete chunk is absorbed. So a slot stores the
// operand and a 16-bit remainder in separate planes, and 15 of 16 decode steps read just the first.
//
// A remainder counts units of 2^-25 of the operand's binade. That is exact unless the value is below 2^-16, and there
// it is rounded to odd, which changes no later rounding to a grid of four units or more. Both uses of the state are
// such roundings: to FP16, and the addition of kStateGrain. So a state that has been stored acts as one that has not.
#pragma once

#include "backend/cuda/delta/chunk.cuh"

namespace lockstep::cuda {

// Adding this rounds any value to a multiple of 2^-37.
inline constexpr float kStateGrain = 0x1p-13F;

// An overflow is not saturated: it becomes a NaN in the outputs, whether or not the state was stored on the way.
__device__ inline void to_operand(const TileSums& sums, uint32_t (&operand)[4]) {
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;"
        : "=r"(operand[r])
        : "f"(sums[r / 2][r % 2 * 2]), "f"(sums[r / 2][r % 2 * 2 + 1]));
  }
}

// The power of two at or below an FP16 value, and for a subnormal one the least normal value.
__device__ inline float binade_of(float rounded) {
  return fmaxf(__uint_as_float(__float_as_uint(rounded) & 0x7f800000), 0x1p-14F);
}

// A lane's part of a tile of the state, as the slot stores it.
struct StoredTile {
  __device__ static StoredTile of(const TileSums& state) {
    uint32_t operand[4];
    to_operand(state, operand);
    uint32_t pairs[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float2 rounded = unpack_f16(operand[r]);
      const float* values = &state[r / 2][r % 2 * 2];
      pairs[r] = __byte_perm(remainder(values[0], rounded.x), remainder(values[1], rounded.y), 0x5410);
    }
    return {{operand[0], operand[1], operand[2], operand[3]}, {pairs[0], pairs[1], pairs[2], pairs[3]}};
  }

  __device__ void expand(TileSums& state) const {
    const uint32_t operand[4] = {rounded.x, rounded.y, rounded.z, rounded.w};
    const uint32_t pairs[4] = {remainders.x, remainders.y, remainders.z, remainders.w};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float2 values = unpack_f16(operand[r]);
      state[r / 2][r % 2 * 2] = joined(values.x, pairs[r] << 16);
      state[r / 2][r % 2 * 2 + 1] = joined(values.y, pairs[r] & 0xffff0000);
    }
  }

  uint4 rounded;
  uint4 remainders;

 private:
  // In the low 16 bits. Rounding half of it down and up, and adding the two, rounds it to odd.
  __device__ static uint32_t remainder(float value, float rounded) {
    constexpr float kToInteger = 0x1.8p23F;
    const float half_units = __uint_as_float(((2 * 127U + 24) << 23) - __float_as_uint(binade_of(rounded)));
    const float rest = value - rounded;
    return __float_as_uint(__fmaf_rd(rest, half_units, kToInteger)) +
           __float_as_uint(__fmaf_ru(rest, half_units, kToInteger));
  }
  // The remainder is in the high 16 bits.
  __device__ static float joined(float rounded, int32_t remainder) {
    return fmaf(static_cast<float>(remainder), binade_of(rounded) * 0x1p-41F, rounded);
  }
};

// A warp's work on one chunk for 16 value columns, whose steps are called in this order. Its sums are transposed: rows
// are the value columns, and columns are the chunk's tokens.
template <bool kPerChannel>
class ChunkStep {
 public:
  using Terms = ChunkTerms<kPerChannel>;

  // K S and Q S, for each tile of key channels in turn. The rows are laid out as load_tile leaves them.
  __device__ void recall(const uint32_t (&state)[4], const uint32_t (&keys)[4], const uint32_t (&queries)[4]) {
    multiply_tiles(updates_, state, keys);
    multiply_tiles(outputs_, state, queries);
  }
  // The same, where wgmma has made them.
  __device__ void take_recalled(const float (&sums)[16]) {
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      updates_[entry / 4][entry % 4] = sums[entry];
      outputs_[entry / 4][entry % 4] = sums[8 + entry];
    }
  }

  // V - K S, with the decays. Up to here, neither triangular matrix is needed.
  __device__ void subtract_from(const Terms& terms, const TileSums& values) {
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      float decay = 1;
      if constexpr (!kPerChannel) decay = of_token(terms.decays.from_start, entry);
      float& sum = updates_[entry / 4][entry % 4];
      sum = fmaf(-decay, sum, values[entry / 4][entry % 4]);
      outputs_[entry / 4][entry % 4] *= decay;
    }
  }

  // U.
  __device__ void solve(const Terms& terms) {
    to_operand(updates_, rounded_updates_);
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) updates_[entry / 4][entry % 4] = 0;
    add_triangle(updates_, rounded_updates_, terms.solve[lane_]);
    to_operand(updates_, rounded_updates_);
  }

  // O.
  __device__ void mix(const Terms& terms) { add_triangle(outputs_, rounded_updates_, terms.mix[lane_]); }
  // A word that depends on both of its MMAs.
  __device__ uint32_t output_bits() const { return __float_as_uint(outputs_[0][0]) | __float_as_uint(outputs_[1][0]); }
  // Lane 4 g + t gets four FP16 outputs of tokens g and 8 + g: columns 2 t and 2 t + 1, and those 8 further on.
  __device__ void round_outputs(uint2 (&outputs)[2]) const {
    uint32_t operand[4];
    to_operand(outputs_, operand);
    outputs[0] = {transposed_matrix(operand[0]), transposed_matrix(operand[1])};
    outputs[1] = {transposed_matrix(operand[2]), transposed_matrix(operand[3])};
  }

  // To absorb a complete chunk, S' = D(0, n) S + [k_j D(j, n)]^T U, is to decay each tile of the state and then to add
  // the product of this operand and the chunk's absorbed keys.
  __device__ void absorbed_updates(const Terms& terms, uint32_t (&operand)[4]) const {
    TileSums updates;
#pragma unroll
    for (int entry = 0; entry < 8; ++entry) {
      updates[entry / 4][entry % 4] = updates_[entry / 4][entry % 4];
      if constexpr (!kPerChannel) updates[entry / 4][entry % 4] *= of_token(terms.decays.to_end, entry);
    }
    to_operand(updates, operand);
  }

 private:
  __device__ static void add_triangle(TileSums& sums, const uint32_t (&operand)[4], uint4 matrix) {
    multiply_tiles(sums, operand, {matrix.x, matrix.y, matrix.z, matrix.w});
  }
  __device__ float of_token(const float* values, int entry) const {
    const float2 pair = reinterpret_cast<const float2*>(values)[entry / 4 * 4 + lane_ % 4];
    return entry % 2 == 0 ? pair.x : pair.y;
  }

  const int lane_ = threadIdx.x % 32;
  TileSums updates_ = {};
  TileSums outputs_ = {};
  uint32_t rounded_updates_[4];
};

__device__ inline void add_grain(TileSums& state) {
#pragma unroll
  for (int entry = 0; entry < 8; ++entry) state[entry / 4][entry % 4] += kStateGrain;
}

// D(0, n) S, for one tile of key channels after add_grain. Takes the grain out again.
template <bool kPerChannel>
__device__ void decay_state(const ChunkTerms<kPerChannel>& terms, int tile, TileSums& state) {
  float4 decay;
  if constexpr (kPerChannel) {
    decay = terms.decays.whole[tile][threadIdx.x % 4];
  } else {
    decay.x = decay.y = decay.z = decay.w = terms.decays.from_start[kDeltaChunk - 1];
  }
  const auto decayed = [](float value, float by) { return fmaf(value, by, -kStateGrain * by); };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    state[0][i] = decayed(state[0][i], i % 2 == 0 ? decay.x : decay.y);
    state[1][i] = decayed(state[1][i], i % 2 == 0 ? decay.z : decay.w);
  }
}

}  // namespace lockstep::cuda
