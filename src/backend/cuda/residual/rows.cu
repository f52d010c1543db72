// The small operations between GEMMs. A block works on one row.
#include "backend/cuda/residual/arguments.h"
#include "backend/cuda/weights/tiles.cuh"

namespace lockstep::cuda {
namespace {

template <class WeightTile>
__global__ void embed(const __grid_constant__ EmbedArgs args) {
  wait_then_allow_next(args.stamp);
  const TokenId named = args.tokens[blockIdx.x];
  const TokenId token = named >= 0 ? named : args.drawn[-1 - named];
  const int lane = threadIdx.x % 32;
  if (lane / 4 != token % 8) return;
  const bool lower = token % kTileRows >= 8;
  const float scale = args.row_terms[token].scale;
  for (int index = threadIdx.x / 32; index < args.k_tiles; index += blockDim.x / 32) {
    WeightTile tile;
    tile.load(args.weight_tiles + (int64_t{token / kTileRows} * args.k_tiles + index) * WeightTile::kBytes, lane);
    float* out = args.residual + (int64_t{blockIdx.x} * args.k_tiles + index) * kTileCols + lane % 4 * 2;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t fragment[4];
      tile.expand(step, fragment);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t pair = lower ? fragment[2 * half + 1] : fragment[2 * half];
        *reinterpret_cast<float2*>(out + 16 * step + 8 * half) = {low_bf16(pair) * scale, high_bf16(pair) * scale};
      }
    }
  }
}

// Four finished outputs of a GEMM that left its sums in planes.
__device__ float4 reduce_four(const Partials& partials, int token, int column) {
  const float* first = partials.sums + int64_t{token} * partials.stride + column;
  const float4 low = load_four(&partials.row_terms[column].scale);
  const float4 high = load_four(&partials.row_terms[column + 2].scale);
  const float scale = partials.token_scales != nullptr ? partials.token_scales[token] : 1.0F;
  float4 planes[kMaxKParts];
#pragma unroll
  for (int plane = 0; plane < kMaxKParts; ++plane) {
    if (plane < partials.planes) planes[plane] = load_four(first + int64_t{plane} * partials.tokens * partials.stride);
  }
  float4 sum = planes[0];
#pragma unroll
  for (int plane = 1; plane < kMaxKParts; ++plane) {
    if (plane < partials.planes) sum = sum + planes[plane];
  }
  return {scale_and_bias(sum.x, {low.x, low.y}, scale), scale_and_bias(sum.y, {low.z, low.w}, scale),
          scale_and_bias(sum.z, {high.x, high.y}, scale), scale_and_bias(sum.w, {high.z, high.w}, scale)};
}

// The weighted outputs of a token's experts, best first, then of the shared one.
__device__ float4 mix_four(const ExpertOutputs& experts, int token, int width, int column) {
  const ExpertChoice* choices = experts.choices + token * (experts.active + 1);
  float4 sum = {};
  const auto add = [&](float weight, const Bf16* rows, int64_t row) {
    const float4 x = load_four(rows + row * width + column);
    sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w)};
  };
#pragma unroll 8
  for (int rank = 0; rank < experts.active; ++rank) add(choices[rank].weight, experts.sorted, choices[rank].row);
  if (experts.shared != nullptr) add(choices[experts.active].weight, experts.shared, token);
  return sum;
}

__global__ void mix(const __grid_constant__ MixArgs args) {
  wait_then_allow_next(args.stamp);
  float* row = args.branch + int64_t{blockIdx.x} * args.width;
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
    *reinterpret_cast<float4*>(row + column) = mix_four(args.experts, blockIdx.x, args.width, column);
  }
}

__global__ void __launch_bounds__(1024) normalize(const __grid_constant__ NormalizeArgs args) {
  extern __shared__ float group_sums[];
  wait_then_allow_next(args.stamp);
  const int64_t row = int64_t{blockIdx.x} * args.width;
  // Whole warps go round together, for the shuffles.
  for (int column = 4 * threadIdx.x; column < round_up(args.width, 128); column += 4 * blockDim.x) {
    const bool live = column < args.width;
    float4 x = {};
    if (live) {
      x = load_four(args.residual + row + column);
      const float4 weight = load_four(args.weight + column);
      if (args.partials.sums != nullptr || args.update != nullptr) {
        x = x + (args.update != nullptr ? load_four(args.update + row + column)
                                        : widen(narrow(reduce_four(args.partials, blockIdx.x, column))));
        *reinterpret_cast<float4*>(args.residual + row + column) = x;
      } else if (args.experts.choices != nullptr) {
        x = x + mix_four(args.experts, blockIdx.x, args.width, column);
        *reinterpret_cast<float4*>(args.residual + row + column) = x;
      }
      store_four(args.normalized + row + column, x * weight);
    }
    const float squares = warp_sum<1, 2>(sum_of_squares(x));
    if (live && column % kNormGroup == 0) group_sums[column / kNormGroup] = squares;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const float scale = inverse_rms_of_groups(group_sums, args.width / kNormGroup, args.epsilon, threadIdx.x);
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
}

__global__ void split_k_reduce(const __grid_constant__ ReduceArgs args) {
  wait_then_allow_next(args.stamp);
  const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= args.outputs) return;
  const float4 four = reduce_four(args.partials, blockIdx.x, column);
  const float values[4] = {four.x, four.y, four.z, four.w};
  const int64_t first = int64_t{blockIdx.x} * args.out_stride + column;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column + i >= args.outputs) break;
    if (args.epilogue == Epilogue::kFloat) {
      static_cast<float*>(args.out)[first + i] = values[i];
    } else {
      static_cast<Bf16*>(args.out)[first + i] = round_to_bf16(values[i]);
    }
  }
}

__global__ void select_rows(const __grid_constant__ SelectArgs args) {
  const int row = args.outputs[blockIdx.x].row;
  wait_then_allow_next(args.stamp);
  const auto* from = reinterpret_cast<const uint4*>(args.rows + int64_t{row} * args.stride);
  auto* to = reinterpret_cast<uint4*>(args.selected + int64_t{blockIdx.x} * args.stride);
  for (int i = threadIdx.x; i < args.stride / 8; i += blockDim.x) to[i] = from[i];
  if (threadIdx.x < blockDim.x - 32) return;
  const float scale = token_scale(args.token_scales, row, threadIdx.x % 32);
  if (threadIdx.x % 32 == 0) args.selected_scales[blockIdx.x] = scale;
}

// The inverse RMS of the row that `four(column)` gives. Called by the whole block, which has one size.
template <class Four>
__device__ float block_inverse_rms(int width, float epsilon, Four four) {
  __shared__ float warp_sums[32];
  float sum = 0;
  for (int column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) sum += sum_of_squares(four(column));
  sum = warp_sum(sum);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  return inverse_rms(warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? warp_sums[threadIdx.x % 32] : 0), width, epsilon);
}

// Returns the function that gives the normalised row.
template <class Four>
__device__ auto normalized(int width, NormArgs norm, Four four) {
  const float scale = block_inverse_rms(width, norm.epsilon, four);
  return [=](int column) { return four(column) * scale * load_four(norm.weight + column); };
}

__global__ void join(const __grid_constant__ JoinArgs args) {
  wait_then_allow_next(args.stamp);
  const float* embedded = args.embedded + int64_t{blockIdx.x} * args.width;
  const float* source = args.source + int64_t{args.source_rows[blockIdx.x]} * args.width;
  const auto first =
      normalized(args.width, args.embedding_norm, [=](int column) { return load_four(embedded + column); });
  const auto hidden = normalized(args.width, args.source_norm, [=](int column) { return load_four(source + column); });
  const auto second = normalized(args.width, args.hidden_norm, hidden);
  Bf16* out = args.out + int64_t{blockIdx.x} * 2 * args.width;
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
    store_four(out + column, first(column));
    store_four(out + args.width + column, second(column));
  }
}

__global__ void widen_rows(const __grid_constant__ WidenArgs args) {
  const float scale = token_scale(args.token_scales, blockIdx.x, threadIdx.x % 32);
  const int64_t row = int64_t{blockIdx.x} * args.stride;
  for (int i = threadIdx.x; i < args.stride; i += blockDim.x) args.out[row + i] = widen(args.rows[row + i]) * scale;
}

__global__ void copy(const __grid_constant__ CopyArgs args) {
  wait_for_previous_kernel(args.stamp);
  const auto* from = static_cast<const uint4*>(args.from);
  const int64_t first = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = first; i < args.units; i += stride) static_cast<uint4*>(args.to)[i] = __ldcv(from + i);
}

__global__ void read_memory(const __grid_constant__ ReadArgs args) {
  const uint4* from =
      static_cast<const uint4*>(args.from) + int64_t{blockIdx.x} * kReadUnits * blockDim.x + threadIdx.x;
  uint32_t seen = 0;
#pragma unroll
  for (int i = 0; i < kReadUnits; ++i) {
    const uint4 unit = __ldcs(from + i * blockDim.x);
    seen ^= unit.x ^ unit.y ^ unit.z ^ unit.w;
  }
  if (seen == 1) *args.sink = seen;
}

}  // namespace

Kernel<EmbedArgs> embed_kernel(Packing packing) {
  return visit_weight_tile(packing,
                           []<class WeightTile>(WeightTile) -> Kernel<EmbedArgs> { return embed<WeightTile>; });
}

Kernel<MixArgs> mix_kernel() { return mix; }
Kernel<NormalizeArgs> normalize_kernel() { return normalize; }
Kernel<ReduceArgs> split_k_reduce_kernel() { return split_k_reduce; }
Kernel<SelectArgs> select_kernel() { return select_rows; }
Kernel<JoinArgs> join_kernel() { return join; }
Kernel<WidenArgs> widen_kernel() { return widen_rows; }
Kernel<CopyArgs> copy_kernel() { return copy; }
Kernel<ReadArgs> read_kernel() { return read_memory; }

}  // namespace lockstep::cuda
