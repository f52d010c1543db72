// LoRA, on tiles of 16 tokens that have one adapter. Tokens are the A operand of mma.sync, so each has sums of its own
// whatever shares its tile, and the first product's results are already laid out as the second's operand.
//
// `shrink` computes in * a^T before or beside the base GEMM. A block has one rank tile of one part, and one split-K
// part. `expand` is the base GEMM's epilogue. A warp has a few units of outputs. It adds the split-K parts first to
// last, rounds them to BF16, multiplies by b one rank tile after another, and adds that to the base GEMM's FP32 result.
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

__device__ void shrink_tile(const ShrinkArgs& args) {
  constexpr int kLoads = kShrinkWarpCols / 32;
  __shared__ float4 warp_sums[kShrinkWarps][32];
  __shared__ float token_scales[kLoraTokens];
  const LoraLayout& layout = args.layout;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int k_part = blockIdx.y % layout.k_parts;
  const int rank_tile = blockIdx.y / layout.k_parts % layout.rank_tiles;
  const int part = blockIdx.y / layout.k_parts / layout.rank_tiles;
  const LoraTile& tile = args.tiles[blockIdx.x];
  const uint8_t* slot = slot_of(args, tile);
  const UpdateHeader header = header_of(slot, part);
  if (rank_tile >= header.rank_tiles) return;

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
  // Without the wait, a fence drops what L1 holds of older inputs.
  args.runs_beside ? __threadfence() : wait_for_previous_kernel();

  if (args.token_scales.ready != nullptr && rows[0] >= 0) prefetch_line(args.token_scales.ready + rows[0]);
  uint4 inputs[kLoads][2];
#pragma unroll
  for (int i = 0; i < 2 * kLoads; ++i) {
    inputs[i / 2][i % 2] = load_eight(args.in + int64_t{rows[i % 2]} * args.in_stride + column + i / 2 * 32,
                                      rows[i % 2] >= 0 && column + i / 2 * 32 < layout.inputs);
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
  static_assert(2 * kShrinkWarps == kLoraTokens);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.rows[warp + 8 * half];
    const float scale = row >= 0 ? token_scale(args.token_scales, row, lane) : 0;
    if (lane == 0) token_scales[warp + 8 * half] = scale * header.scale;
  }

  // Eight tokens at a time, to stay within the shared memory that a GEMM leaves free.
  float4* low = low_of(args, part, rank_tile) + k_part * kLowFours + lane;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == 1 && tile.rows[8] < 0) return;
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

__global__ void __launch_bounds__(32 * kShrinkWarps, 3) shrink(const __grid_constant__ ShrinkArgs args) {
  allow_next_kernel();
  shrink_tile(args);
  // One block waits on behalf of the kernels that follow. The others leave their SM to the next block.
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_kernel(args.stamp);
}

// Adds the split-K parts of one lane's four values.
__device__ uint2 reduce_low(const float4* low, int k_parts) {
  constexpr int kAtOnce = 4;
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

// What a lane adds to the outputs of its warp's units. The whole GPU waits for each trip to L2 that follows the base
// GEMM, so `prepare` makes those that it can before.
template <int kUnits>
class Deltas {
 public:
  __device__ void prepare(const ExpandArgs& args, const uint8_t* slot, int part, int first_unit) {
    const UpdatePlace& place = args.layout.places[part];
    rank_tiles_ = header_of(slot, part).rank_tiles;
    low_ = low_of(args, part, 0);
    b_ = reinterpret_cast<const uint4*>(slot + place.b) + (first_unit - place.first_strip * kStripUnits) * 32 + lane();
    b_step_ = place.strips * kStripUnits * 32;
    if (rank_tiles_ > 0) load_weights();
  }

  // Sends for what `add` reads first.
  __device__ void request(int k_parts, bool has_lower) const {
    constexpr int kLineFours = 8;
    if (rank_tiles_ == 0) return;
#pragma unroll 1
    for (int at = lane() * kLineFours; at < k_parts * kLowFours; at += 32 * kLineFours) {
      if (has_lower || at % kLowFours < 32) prefetch_line(low_ + at);
    }
  }

  __device__ void add(int k_parts, bool has_lower) {
#pragma unroll 1
    for (int rank_tile = 0; rank_tile < rank_tiles_; ++rank_tile, b_ += b_step_, low_ += k_parts * kLowFours) {
      if (rank_tile > 0) load_weights();
      const uint2 upper = reduce_low(low_ + lane(), k_parts);
      const uint2 lower = has_lower ? reduce_low(low_ + 32 + lane(), k_parts) : uint2{};
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        mma_bf16(sums_[unit][0], {upper.x, lower.x, upper.y, lower.y}, weights_[unit].x, weights_[unit].y);
        mma_bf16(sums_[unit][1], {upper.x, lower.x, upper.y, lower.y}, weights_[unit].z, weights_[unit].w);
      }
    }
  }

  // A delta of zero changes no bit, not even the sign of a zero.
  __device__ float4 added_to(float4 base, int unit, int half) const {
    const auto plus = [](float value, float delta) { return delta == 0 ? value : value + delta; };
    return {plus(base.x, sums_[unit][0][2 * half]), plus(base.y, sums_[unit][0][2 * half + 1]),
            plus(base.z, sums_[unit][1][2 * half]), plus(base.w, sums_[unit][1][2 * half + 1])};
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ void load_weights() {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) weights_[unit] = b_[32 * unit];
  }

  int rank_tiles_;
  const float4* low_;
  const uint4* b_;
  int b_step_;
  uint4 weights_[kUnits];
  float sums_[kUnits][2][4] = {};  // [unit][j][as mma.sync leaves them]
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

// The three ways in which the base GEMM leaves its results. Each loads a lane's outputs of one token, whose first is
// `output`, and finishes them with their deltas. Units past the last output read the first again.

template <int kCount>
struct PlainBase {
  static constexpr int kUnits = kCount;
  static constexpr int kSides = 1;

  __device__ PlainBase(const ExpandArgs& args, int output) : args(args), output(output) {}
  __device__ void load(int row) {
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int column = output + unit * kUnitOutputs;
      fours[unit] =
          load_four(args.base.sums + int64_t{row} * args.base.stride + (column < args.layout.outputs ? column : 0));
    }
  }
  __device__ float4 finish(const Deltas<kUnits> (&deltas)[1], int unit, int half) const {
    return deltas[0].added_to(fours[unit], unit, half);
  }

  const ExpandArgs& args;
  int output;
  float4 fours[kUnits];
};

struct GatedBase {
  static constexpr int kUnits = kStripUnits;
  static constexpr int kSides = 2;

  __device__ GatedBase(const ExpandArgs& args, int output) : args(args), output(output) {}
  __device__ void load(int row) {
    const float* sums = args.base.sums + int64_t{row} * args.base.stride;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int own = output + unit * kUnitOutputs < args.layout.outputs ? output + unit * kUnitOutputs : 0;
      const int column = args.first_up == 0 ? own / 8 * 16 + own % 8 : own;
      gates[unit] = load_four(sums + column);
      ups[unit] = load_four(sums + column + (args.first_up == 0 ? 8 : args.first_up));
    }
  }
  __device__ float4 finish(const Deltas<kUnits> (&deltas)[2], int unit, int half) const {
    float4 gate = deltas[0].added_to(gates[unit], unit, half);
    float4 up = deltas[1].added_to(ups[unit], unit, half);
    if (args.first_up != 0) {
      gate = widen(narrow(gate));
      up = widen(narrow(up));
    }
    return {apply_gate(gate.x, up.x, args.gate), apply_gate(gate.y, up.y, args.gate),
            apply_gate(gate.z, up.z, args.gate), apply_gate(gate.w, up.w, args.gate)};
  }

  const ExpandArgs& args;
  int output;
  float4 gates[kUnits];
  float4 ups[kUnits];
};

// With the sums and roundings of reduce_four.
struct SplitBase {
  static constexpr int kUnits = 1;
  static constexpr int kSides = 1;

  __device__ SplitBase(const ExpandArgs& args, int output)
      : base(args.base), column(output < args.layout.outputs ? output : 0) {
    prefetch_line(base.row_terms + column);
  }
  __device__ void load(int row) {
    const float* first = base.sums + int64_t{row} * base.stride + column;
    float4 planes[kMaxKParts];
#pragma unroll
    for (int plane = 0; plane < kMaxKParts; ++plane) {
      if (plane < base.planes) planes[plane] = load_four(first + plane * base.tokens * base.stride);
    }
    scale = base.token_scales != nullptr ? base.token_scales[row] : 1.0F;
    sum = planes[0];
#pragma unroll
    for (int plane = 1; plane < kMaxKParts; ++plane) {
      if (plane < base.planes) sum = sum + planes[plane];
    }
  }
  __device__ float4 finish(const Deltas<1> (&deltas)[1], int unit, int half) const {
    const float4 low = load_four(&base.row_terms[column].scale);
    const float4 high = load_four(&base.row_terms[column + 2].scale);
    return deltas[0].added_to(
        {scale_and_bias(sum.x, {low.x, low.y}, scale), scale_and_bias(sum.y, {low.z, low.w}, scale),
         scale_and_bias(sum.z, {high.x, high.y}, scale), scale_and_bias(sum.w, {high.z, high.w}, scale)},
        unit, half);
  }

  const Partials& base;
  int column;
  float4 sum;
  float scale;
};

template <class Base>
__global__ void __launch_bounds__(32 * kExpandWarps, Base::kUnits == 1 ? 6 : 5 - Base::kSides)
    expand(const __grid_constant__ ExpandArgs args) {
  allow_next_kernel();
  const LoraLayout& layout = args.layout;
  const int lane = threadIdx.x % 32;
  const int first_unit = (blockIdx.y * kExpandWarps + threadIdx.x / 32) * Base::kUnits;
  if (first_unit * kUnitOutputs >= layout.outputs) return;
  const LoraTile& tile = args.tiles[blockIdx.x];
  const uint8_t* slot = slot_of(args, tile);
  const int rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]};
  const bool has_lower = tile.rows[8] >= 0;
  const int strip = first_unit / kStripUnits;
  int part = 0;
  while (strip >= layout.places[part].first_strip + layout.places[part].strips) ++part;
  const int first_output = first_unit * kUnitOutputs + lane % 4 * 4;
  Base base(args, first_output);
  Deltas<Base::kUnits> deltas[Base::kSides];
#pragma unroll
  for (int side = 0; side < Base::kSides; ++side) deltas[side].prepare(args, slot, part + side, first_unit);
  wait_for_previous_kernel(args.stamp);

#pragma unroll
  for (const auto& side : deltas) side.request(layout.k_parts, has_lower);
  base.load(max(rows[0], 0));
#pragma unroll
  for (auto& side : deltas) side.add(layout.k_parts, has_lower);
    // Further parts may begin within the strip.
#pragma unroll 1
  for (part += Base::kSides; part < layout.parts && layout.places[part].first_strip == strip; ++part) {
    deltas[0].prepare(args, slot, part, first_unit);
    deltas[0].add(layout.k_parts, has_lower);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows[half] < 0) return;
    if (half == 1) base.load(rows[1]);
#pragma unroll
    for (int unit = 0; unit < Base::kUnits; ++unit) {
      store_outputs(args, rows[half], first_output + unit * kUnitOutputs, base.finish(deltas, unit, half));
    }
  }
}

}  // namespace

Kernel<ShrinkArgs> lora_shrink_kernel() { return shrink; }

ExpandKernel lora_expand_kernel(bool is_gated, bool is_split, bool is_small) {
  if (is_split) return {expand<SplitBase>, 1};
  if (is_gated) return {expand<GatedBase>, GatedBase::kUnits};
  return is_small ? ExpandKernel{expand<PlainBase<1>>, 1} : ExpandKernel{expand<PlainBase<4>>, 4};
}

}  // namespace lockstep::cuda
