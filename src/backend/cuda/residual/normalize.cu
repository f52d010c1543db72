// RMSNorm, and the kernels that copy normalised rows. A block takes one row.
//
// `normalize` first adds a sublayer's output to the residual, then writes x * weight and 1 / rms apart (see
// TokenScales). Squares are added pairwise in groups of 16 columns and then by inverse_rms_of_groups, whatever the
// block's size, and the fused GEMV and MoE decode keep that order too. It can also quantise the row, as
// gemm/native/quantize.cu would. `join` and `keep_hidden` scale their own rows.
#include "backend/cuda/gemm/epilogue.cuh"
#include "backend/cuda/gemm/native/quantize.cuh"
#include "backend/cuda/residual/normalize_arguments.h"
#include "backend/cuda/residual/target.cuh"

namespace lockstep::cuda {
namespace {

// A thread's columns: kCount pieces of four, one in each 128 columns of its warp's. It requests them all before it uses
// any. Whole warps go round a row together, for the shuffles.
template <int kCount>
struct Pieces {
  static constexpr int kStride = 128;

  __device__ Pieces(int round, int width)
      : first(round + threadIdx.x / 32 * kCount * kStride + threadIdx.x % 32 * 4), left(width - first) {}
  __device__ bool has(int piece) const { return piece * kStride < left; }
  template <class Four, class Value>
  __device__ Four load(const Value* row, int piece, bool streams = false) const {
    const auto* from = reinterpret_cast<const Four*>(row + first + piece * kStride);
    return !has(piece) ? Four{} : streams ? __ldcs(from) : *from;
  }
  template <class Four, class Value>
  __device__ void store(Value* row, int piece, Four four, bool streams = false) const {
    auto* to = reinterpret_cast<Four*>(row + first + piece * kStride);
    if (has(piece)) streams ? __stcs(to, four) : __stwb(to, four);
  }

  int first;
  int left;
};

// The weighted outputs of a token's experts, best first, then of the shared one.
template <int kCount>
__device__ void mix_pieces(const ExpertOutputs& experts, int token, int width, Pieces<kCount> pieces,
                           float4 (&sums)[kCount]) {
  constexpr int kBatch = 9;
  const int count = experts.active + (experts.shared != nullptr ? 1 : 0);
  const int own_rank = min(int(threadIdx.x % 32), count - 1);
  const ExpertChoice own = experts.choices[token * (experts.active + 1) + own_rank];
  const Bf16* own_row =
      own_rank < experts.active ? experts.sorted + int64_t{own.row} * width : experts.shared + int64_t{token} * width;
#pragma unroll
  for (float4& sum : sums) sum = {};
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    uint2 values[kBatch][kCount];
    // Ranks past the last read its row again.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto* row =
          reinterpret_cast<const Bf16*>(__shfl_sync(kFullWarp, reinterpret_cast<uint64_t>(own_row), first + i));
      __builtin_assume(__isGlobal(row));
#pragma unroll
      for (int p = 0; p < kCount; ++p) values[i][p] = pieces.template load<uint2>(row, p);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kFullWarp, own.weight, first + i);
#pragma unroll
      for (int p = 0; p < kCount; ++p) {
        if (first + i < count) sums[p] = add_scaled(sums[p], weight, widen(values[i][p]));
      }
    }
  }
}

__global__ void mix(const __grid_constant__ MixArgs args) {
  wait_then_allow_next(args.stamp);
  for (int round = 0; round < args.width; round += 4 * blockDim.x) {
    const Pieces<1> pieces(round, args.width);
    float4 sums[1];
    mix_pieces(args.experts, blockIdx.x, args.width, pieces, sums);
    pieces.store(args.branch + int64_t{blockIdx.x} * args.width, 0, sums[0]);
  }
}

// Last row first: L2 still holds the rows written last, and will then hold those that the next GEMM reads first.
__device__ int own_row() { return gridDim.x - 1 - blockIdx.x; }

// What a sublayer adds to the residual. Returns false if there is nothing.
template <Addend kAddend, int kCount>
__device__ bool load_addend(const NormalizeArgs& args, Pieces<kCount> pieces, float4 (&addend)[kCount]) {
  if constexpr (kAddend == Addend::kExperts) {
    mix_pieces(args.experts, own_row(), args.width, pieces, addend);
  } else if constexpr (kAddend == Addend::kPartials) {
    addend[0] = pieces.has(0) ? widen(narrow(reduce_four(args.partials, own_row(), pieces.first))) : float4{};
  } else {
    if (args.update == nullptr) return false;
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      addend[p] = widen(pieces.template load<uint2>(args.update + int64_t{own_row()} * args.width, p));
    }
  }
  return true;
}

template <Addend kAddend>
__global__ void __launch_bounds__(1024) normalize(const __grid_constant__ NormalizeRowsArgs args) {
  constexpr int kCount = normalize_pieces(kAddend);
  extern __shared__ float group_sums[];
  __shared__ uint32_t peaks[32];
  // The GEMM after it may request its weights while the one before it ends.
  allow_next_kernel();
  if (threadIdx.x < args.width / 32) prefetch_line(args.weight + 32 * threadIdx.x);
  wait_for_previous_kernel(args.stamp);
  const int lane = threadIdx.x % 32;
  const int64_t row = int64_t{own_row()} * args.width;
  uint32_t pairs[2 * kCount];
  int round = 0;
#pragma unroll 1
  do {
    const Pieces<kCount> pieces(round, args.width);
    float4 x[kCount];
#pragma unroll
    for (int p = 0; p < kCount; ++p) x[p] = pieces.template load<float4>(args.residual + row, p, args.streams_residual);
    float4 addend[kCount];
    if (load_addend<kAddend>(args, pieces, addend)) {
#pragma unroll
      for (int p = 0; p < kCount; ++p) x[p] = x[p] + addend[p];
#pragma unroll
      for (int p = 0; p < kCount; ++p) pieces.store(args.residual + row, p, x[p], args.streams_residual);
    }
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      const uint2 four = narrow(x[p] * pieces.template load<float4>(args.weight, p));
      pairs[2 * p] = four.x;
      pairs[2 * p + 1] = four.y;
    }
#pragma unroll
    for (int p = 0; p < kCount; ++p) {
      pieces.store(args.normalized + row, p, uint2{pairs[2 * p], pairs[2 * p + 1]});
      const float squares = warp_sum<1, 2>(sum_of_squares(x[p]));
      if (pieces.has(p) && lane % 4 == 0) group_sums[(pieces.first + p * pieces.kStride) / kNormGroup] = squares;
    }
    round += 4 * kCount * blockDim.x;
  } while (round < args.width);
  const Fp8Rows& quantized = args.quantized;
  peaks[threadIdx.x / 32] = __reduce_max_sync(kFullWarp, peak_of(pairs));
  __syncthreads();
  const float scale = row_scale(__reduce_max_sync(kFullWarp, lane < blockDim.x / 32 ? peaks[lane] : 0), kE4m3Max);
  const float factor = 1 / scale;
  const Pieces<kCount> pieces(0, quantized.columns);
  uint8_t* codes = quantized.codes + int64_t{own_row()} * quantized.columns;
#pragma unroll
  for (int p = 0; p < kCount; ++p) pieces.store(codes, p, fp8_codes({pairs[2 * p], pairs[2 * p + 1]}, factor));
  if (threadIdx.x >= 32) return;
  const float inverse = inverse_rms_of_groups(group_sums, args.width / kNormGroup, args.epsilon, lane);
  if (lane != 0) return;
  args.scales[own_row()] = inverse;
  if (quantized.columns > 0) quantized.scales[own_row()] = inverse * scale;
}

// The inverse RMS of the row that `four(column)` gives. Called by a whole block of kRowNormThreads.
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

__global__ void keep_hidden(const __grid_constant__ HiddenArgs args) {
  const float* row = args.residual + int64_t{args.rows[blockIdx.x]} * args.width;
  auto* out = reinterpret_cast<float4*>(args.out + int64_t{blockIdx.x} * args.width);
  wait_then_allow_next(args.stamp);
  const auto hidden = normalized(args.width, args.norm, [=](int column) { return load_four(row + column); });
  for (int column = 4 * threadIdx.x; column < args.width; column += 4 * blockDim.x) {
    out[column / 4] = args.norm.weight != nullptr ? hidden(column) : load_four(row + column);
  }
}

__global__ void widen_rows(const __grid_constant__ WidenArgs args) {
  const float scale = token_scale(args.token_scales, blockIdx.x, threadIdx.x % 32);
  const int64_t row = int64_t{blockIdx.x} * args.stride;
  for (int i = threadIdx.x; i < args.stride; i += blockDim.x) args.out[row + i] = widen(args.rows[row + i]) * scale;
}

}  // namespace

Kernel<MixArgs> mix_kernel() { return mix; }
Kernel<NormalizeRowsArgs> normalize_kernel(Addend addend) {
  if (addend == Addend::kExperts) return normalize<Addend::kExperts>;
  return addend == Addend::kPartials ? normalize<Addend::kPartials> : normalize<Addend::kRows>;
}
Kernel<JoinArgs> join_kernel() { return join; }
Kernel<HiddenArgs> keep_hidden_kernel() { return keep_hidden; }
Kernel<WidenArgs> widen_kernel() { return widen_rows; }

}  // namespace lockstep::cuda
