// LoRA, on tiles of 16 tokens that have one adapter. Tokens are the A operand of mma.sync, so each has sums of its own
// whatever shares its tile, and the first product's results are already laid out as the second's operand.
//
// `shrink` computes in * a^T before the base GEMM. A block has one rank tile of one part, and one split-K part.
// `expand` is the base GEMM's epilogue. A warp has a strip of outputs. It adds the split-K parts first to last, rounds
// them to BF16, multiplies by b one rank tile after another, and adds that to the base GEMM's FP32 result.
#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/lora/arguments.h"

namespace lockstep::cuda {
namespace {

// Of the 16 x 16 sums of a block of `shrink`.
constexpr int kLowFours = kLoraTokens * kRankTile / 4;

__device__ const uint8_t* slot_of(const LoraArgs& args, const LoraTile& tile) {
  return args.slots + slot_offset(args.layout, tile.adapter);
}

__device__ UpdateHeader header_of(const uint8_t* slot, int part) {
  return reinterpret_cast<const UpdateHeader*>(slot)[part];
}

__device__ float4* low_of(const LoraArgs& args, int part, int rank_tile) {
  const LoraLayout& layout = args.layout;
  const int64_t index = (int64_t{blockIdx.x} * layout.parts + part) * layout.rank_tiles + rank_tile;
  return reinterpret_cast<float4*>(args.low) + index * layout.k_parts * kLowFours;
}

__device__ uint4 load_eight(const Bf16* from, bool is_live) {
  return is_live ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

// Memory would idle until the base GEMM starts, so what that and `expand` read first is sent for now.
__device__ void fetch_ahead(const WeightsAhead& ahead) {
  const int blocks = gridDim.x * gridDim.y;
  for (int run = blockIdx.y * gridDim.x + blockIdx.x + threadIdx.x * blocks; run < ahead.runs;
       run += blocks * blockDim.x) {
    prefetch_to_l2(ahead.weights + int64_t{run} * ahead.run_bytes, ahead.bytes);
  }
}

__device__ void fetch_operands(const uint8_t* slot, const UpdatePlace& place, int rank_tile, int k_part, int k_parts) {
  for (int strip = k_part + threadIdx.x * k_parts; strip < place.strips; strip += k_parts * blockDim.x) {
    prefetch_to_l2(slot + place.b + (int64_t{rank_tile} * place.strips + strip) * kStripBytes, kStripBytes);
  }
}

__global__ void __launch_bounds__(32 * kShrinkWarps) shrink(const __grid_constant__ ShrinkArgs args) {
  constexpr int kLoads = kShrinkWarpCols / 32;
  __shared__ float4 warp_sums[kShrinkWarps][32];
  __shared__ float token_scales[kLoraTokens];
  allow_next_kernel();
  const LoraLayout& layout = args.layout;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int k_part = blockIdx.y % layout.k_parts;
  const int rank_tile = blockIdx.y / layout.k_parts % layout.rank_tiles;
  const int part = blockIdx.y / layout.k_parts / layout.rank_tiles;
  const LoraTile& tile = args.tiles[blockIdx.x];
  const uint8_t* slot = slot_of(args, tile);
  const UpdateHeader header = header_of(slot, part);
  if (rank_tile >= header.rank_tiles) {
    fetch_ahead(args.ahead);
    return wait_for_previous_kernel(args.stamp);
  }

  // A lane loads eight neighbouring columns, which serve two MMAs. Both operands then have them in the same order.
  const int column = k_part * kShrinkPartCols + warp * kShrinkWarpCols + lane % 4 * 8;
  const Bf16* a = reinterpret_cast<const Bf16*>(slot + layout.places[part].a) +
                  int64_t{rank_tile * kRankTile + lane / 4} * layout.inputs + column;
  uint4 weights[kLoads][2];
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) {
    weights[i / 2][i % 2] = load_eight(a + i % 2 * 8 * layout.inputs + i / 2 * 32, column + i / 2 * 32 < layout.inputs);
  }
  const int rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]};
  const int scaled_rows[2] = {tile.rows[warp], tile.rows[warp + 8]};
  const bool has_lower = tile.rows[8] >= 0;
  fetch_ahead(args.ahead);
  if (gridDim.x <= kLoraTokens) fetch_operands(slot, layout.places[part], rank_tile, k_part, layout.k_parts);
  wait_for_previous_kernel(args.stamp);

  uint4 inputs[kLoads][2];
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) {
    inputs[i / 2][i % 2] = load_eight(args.in + int64_t{rows[i % 2]} * args.in_stride + column + i / 2 * 32,
                                      rows[i % 2] >= 0 && column + i / 2 * 32 < layout.inputs);
  }
  static_assert(2 * kShrinkWarps == kLoraTokens);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float scale = scaled_rows[half] >= 0 ? token_scale(args.token_scales, scaled_rows[half], lane) : 0;
    if (lane == 0) token_scales[warp + 8 * half] = scale * header.scale;
  }
  float sums[2][4] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint4(&in)[2] = inputs[i];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      mma_bf16(sums[n], {in[0].x, in[1].x, in[0].y, in[1].y}, weights[i][n].x, weights[i][n].y);
      mma_bf16(sums[n], {in[0].z, in[1].z, in[0].w, in[1].w}, weights[i][n].z, weights[i][n].w);
    }
  }

  // Eight tokens at a time, to stay within the shared memory that a GEMM leaves free.
  float4* low = low_of(args, part, rank_tile) + k_part * kLowFours + lane;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == 1 && !has_lower) return;
    if (half == 1) __syncthreads();
    warp_sums[warp][lane] = {sums[0][2 * half], sums[0][2 * half + 1], sums[1][2 * half], sums[1][2 * half + 1]};
    __syncthreads();
    if (warp != 0) continue;
    float4 total = warp_sums[0][lane];
#pragma unroll
    for (int other = 1; other < kShrinkWarps; ++other) total = total + warp_sums[other][lane];
    low[32 * half] = total * token_scales[8 * half + lane / 4];
  }
}

// Adds the split-K parts of one lane's four values.
__device__ uint2 reduce_low(const float4* low, int k_parts) {
  constexpr int kAtOnce = 6;
  float4 total = {};
#pragma unroll 1
  for (int first = 0; first < k_parts; first += kAtOnce) {
    float4 fours[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) fours[i] = first + i < k_parts ? low[(first + i) * kLowFours] : float4{};
#pragma unroll
    for (const float4& four : fours) total = total + four;
  }
  return narrow(total);
}

// What a lane adds to its outputs: [unit][token / 8].
struct Deltas {
  float sums[kStripUnits][2][4] = {};  // [unit][j][as mma.sync leaves them]

  __device__ void add(const ExpandArgs& args, const uint8_t* slot, int part, int strip, bool has_lower) {
    const UpdatePlace& place = args.layout.places[part];
    const int lane = threadIdx.x % 32;
    const int rank_tiles = header_of(slot, part).rank_tiles;
    const uint4* b =
        reinterpret_cast<const uint4*>(slot + place.b + (strip - place.first_strip) * int64_t{kStripBytes});
#pragma unroll 1
    for (int rank_tile = 0; rank_tile < rank_tiles; ++rank_tile, b += place.strips * (kStripBytes / sizeof(uint4))) {
      uint4 weights[kStripUnits];
#pragma unroll
      for (int unit = 0; unit < kStripUnits; ++unit) weights[unit] = b[32 * unit + lane];
      const float4* low = low_of(args, part, rank_tile) + lane;
      const uint2 upper = reduce_low(low, args.layout.k_parts);
      const uint2 lower = has_lower ? reduce_low(low + 32, args.layout.k_parts) : uint2{};
#pragma unroll
      for (int unit = 0; unit < kStripUnits; ++unit) {
        mma_bf16(sums[unit][0], {upper.x, lower.x, upper.y, lower.y}, weights[unit].x, weights[unit].y);
        mma_bf16(sums[unit][1], {upper.x, lower.x, upper.y, lower.y}, weights[unit].z, weights[unit].w);
      }
    }
  }

  // A delta of zero changes no bit, not even the sign of a zero.
  __device__ float4 added_to(float4 base, int unit, int half) const {
    const auto plus = [](float value, float delta) { return delta == 0 ? value : value + delta; };
    return {plus(base.x, sums[unit][0][2 * half]), plus(base.y, sums[unit][0][2 * half + 1]),
            plus(base.z, sums[unit][1][2 * half]), plus(base.w, sums[unit][1][2 * half + 1])};
  }
};

__device__ void store_outputs(const ExpandArgs& args, int row, int column, float4 four) {
  const int64_t at = int64_t{row} * args.out_stride + column;
  const int left = args.layout.outputs - column;
  const bool is_float = args.epilogue == Epilogue::kFloat;
  if (left >= 4 && is_float) return __stwb(reinterpret_cast<float4*>(static_cast<float*>(args.out) + at), four);
  if (left >= 4) return store_four(static_cast<Bf16*>(args.out) + at, four);
  const float values[3] = {four.x, four.y, four.z};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (i < left && is_float) static_cast<float*>(args.out)[at + i] = values[i];
    if (i < left && !is_float) static_cast<Bf16*>(args.out)[at + i] = round_to_bf16(values[i]);
  }
}

// A lane's outputs of the base GEMM for one token, with the sums and roundings of reduce_four.
__device__ void load_base(const Partials& base, int row, const int (&columns)[kStripUnits],
                          float4 (&fours)[kStripUnits]) {
  constexpr int kAtOnce = 4;
  const float* sums = base.sums + int64_t{row} * base.stride;
  const int64_t plane = int64_t{base.tokens} * base.stride;
#pragma unroll
  for (int unit = 0; unit < kStripUnits; ++unit) fours[unit] = load_four(sums + columns[unit]);
  if (base.row_terms == nullptr) return;
  const float scale = base.token_scales != nullptr ? base.token_scales[row] : 1.0F;
#pragma unroll 1
  for (int first = 1; first < base.planes; first += kAtOnce) {
    float4 later[kAtOnce][kStripUnits];
#pragma unroll
    for (int i = 0; i < kAtOnce * kStripUnits; ++i) {
      const int index = min(first + i / kStripUnits, base.planes - 1);
      later[i / kStripUnits][i % kStripUnits] = load_four(sums + index * plane + columns[i % kStripUnits]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kStripUnits; ++i) {
      float4& four = fours[i % kStripUnits];
      if (first + i / kStripUnits < base.planes) four = four + later[i / kStripUnits][i % kStripUnits];
    }
  }
#pragma unroll
  for (int unit = 0; unit < kStripUnits; ++unit) {
    const float4 low = load_four(&base.row_terms[columns[unit]].scale);
    const float4 high = load_four(&base.row_terms[columns[unit] + 2].scale);
    float4& x = fours[unit];
    x = {scale_and_bias(x.x, {low.x, low.y}, scale), scale_and_bias(x.y, {low.z, low.w}, scale),
         scale_and_bias(x.z, {high.x, high.y}, scale), scale_and_bias(x.w, {high.z, high.w}, scale)};
  }
}

template <bool kGated>
__global__ void __launch_bounds__(32 * kExpandWarps) expand(const __grid_constant__ ExpandArgs args) {
  constexpr int kSides = kGated ? 2 : 1;
  allow_next_kernel();
  const LoraLayout& layout = args.layout;
  const int lane = threadIdx.x % 32;
  const int strip = blockIdx.y * kExpandWarps + threadIdx.x / 32;
  const LoraTile& tile = args.tiles[blockIdx.x];
  const uint8_t* slot = slot_of(args, tile);
  const int rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]};
  const bool has_lower = tile.rows[8] >= 0;
  prefetch_line(slot);
  // Of the base GEMM's results. Units past the last output read the first again.
  int columns[kSides][kStripUnits];
  const int first_output = strip * kStripOutputs + lane % 4 * 4;
#pragma unroll
  for (int unit = 0; unit < kStripUnits; ++unit) {
    const int output = first_output + unit * kUnitOutputs < layout.outputs ? first_output + unit * kUnitOutputs : 0;
    columns[0][unit] = kGated && args.first_up == 0 ? output / 8 * 16 + output % 8 : output;
    if constexpr (kGated) columns[1][unit] = columns[0][unit] + (args.first_up == 0 ? 8 : args.first_up);
  }
  wait_for_previous_kernel(args.stamp);
  if (strip * kStripOutputs >= layout.outputs) return;

  // The first tokens' results are on their way while the updates are computed.
  float4 base[kSides][kStripUnits];
  const auto load_row = [&](int row) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if constexpr (kGated) {
#pragma unroll
        for (int unit = 0; unit < kStripUnits; ++unit) {
          base[side][unit] = load_four(args.base.sums + int64_t{max(row, 0)} * args.base.stride + columns[side][unit]);
        }
      } else {
        load_base(args.base, max(row, 0), columns[side], base[side]);
      }
    }
  };
  load_row(rows[0]);
  Deltas deltas[kSides];
  if constexpr (kGated) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) deltas[side].add(args, slot, side, strip, has_lower);
  } else {
#pragma unroll 1
    for (int part = 0; part < layout.parts; ++part) {
      const int within = strip - layout.places[part].first_strip;
      if (within >= 0 && within < layout.places[part].strips) deltas[0].add(args, slot, part, strip, has_lower);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows[half] < 0) return;
    if (half == 1) load_row(rows[1]);
#pragma unroll
    for (int unit = 0; unit < kStripUnits; ++unit) {
      float4 four = deltas[0].added_to(base[0][unit], unit, half);
      if constexpr (kGated) {
        float4 up = deltas[1].added_to(base[1][unit], unit, half);
        if (args.first_up != 0) {
          four = widen(narrow(four));
          up = widen(narrow(up));
        }
        four = {apply_gate(four.x, up.x, args.gate), apply_gate(four.y, up.y, args.gate),
                apply_gate(four.z, up.z, args.gate), apply_gate(four.w, up.w, args.gate)};
      }
      store_outputs(args, rows[half], first_output + unit * kUnitOutputs, four);
    }
  }
}

}  // namespace

Kernel<ShrinkArgs> lora_shrink_kernel() { return {shrink, kTma}; }
Kernel<ExpandArgs> lora_expand_kernel(bool gated) { return gated ? expand<true> : expand<false>; }

}  // namespace lockstep::cuda
