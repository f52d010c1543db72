// Quantises the rows that a GEMM is about to read, to E4M3 or NVFP4. A block takes one row in two passes: its largest
// magnitude, which sets the row's scale, and then the codes. No sum is involved, so no order matters.
#include "backend/cuda/gemm/native/arguments.h"
#include "backend/cuda/gemm/native/quantize.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

// Last row first: L2 still holds the rows written last, and will then hold those that the GEMM reads first.
__device__ int own_row() { return gridDim.x - 1 - blockIdx.x; }

// `value(i)` gives each of the sixteen.
template <class Value>
__device__ void store_expanded(const QuantizeArgs& args, int column, Value value) {
  Bf16* to = reinterpret_cast<Bf16*>(args.out) + int64_t{own_row()} * args.out_columns + column;
#pragma unroll
  for (int i = 0; i < Sixteen::kCols; i += 4) store_four(to + i, {value(i), value(i + 1), value(i + 2), value(i + 3)});
}

template <bool kNative>
__device__ void store_fp8(const QuantizeArgs& args, int column, const Sixteen& values, float factor) {
  const uint4 codes = values.to_fp8(factor);
  if constexpr (kNative) {
    *reinterpret_cast<uint4*>(args.out + int64_t{own_row()} * args.out_columns + column) = codes;
  } else {
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
    store_expanded(args, column, [&](int i) { return e4m3_to_float(words[i / 4] >> i % 4 * 8); });
  }
}

template <bool kNative>
__device__ void store_nvfp4(const QuantizeArgs& args, int column, const Sixteen& values, float factor) {
  const uint8_t scale_code = float_to_e4m3(__uint_as_float(values.peak()) * factor / kE2m1Max);
  const float scale = e4m3_to_float(scale_code);
  const float to_code = scale > 0 ? factor / scale : 0;
  const auto code = [&](int i) -> uint32_t {
    return float_to_e2m1((i % 2 == 0 ? low_bf16(values.pairs[i / 2]) : high_bf16(values.pairs[i / 2])) * to_code);
  };
  if constexpr (kNative) {
    const int token = own_row() % 8;
    const int64_t index = int64_t{own_row() / 8} * (args.columns / kTileCols) + column / kTileCols;
    uint8_t* tile = args.out + index * Nvfp4Inputs::kBytes;
    tile[Nvfp4Inputs::scale_offset(token, column % kTileCols)] = scale_code;
#pragma unroll
    for (int first = 0; first < Sixteen::kCols; first += 8) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) word |= code(first + i) << 4 * i;
      *reinterpret_cast<uint32_t*>(tile + Nvfp4Inputs::code_offset(token, column % kTileCols + first)) = word;
    }
  } else {
    store_expanded(args, column, [&](int i) { return e2m1_to_float(code(i)) * scale; });
  }
}

// The first rounds of a row stay in registers, and later ones are read again.
template <InputType kType, bool kNative, int kKeptRounds>
__global__ void __launch_bounds__(kThreads) quantize(const __grid_constant__ QuantizeArgs args) {
  __shared__ uint32_t peaks[kThreads / 32];
  // The GEMM may request its weights while the kernel before this one ends.
  allow_next_kernel();
  wait_for_previous_kernel(args.stamp);
  const int lane = threadIdx.x % 32;
  const Bf16* row = args.rows + int64_t{own_row()} * args.stride;
  const auto column_of = [](int round) -> int { return (round * kThreads + threadIdx.x) * Sixteen::kCols; };
  const auto load = [&](int round) {
    Sixteen values;
    if (column_of(round) < args.columns) values.load_once(row + column_of(round));
    return values;
  };
  Sixteen kept[kKeptRounds];
#pragma unroll
  for (int round = 0; round < kKeptRounds; ++round) kept[round] = load(round);
  const float token = threadIdx.x < 32 ? token_scale(args.token_scales, own_row(), lane) : 0;
  uint32_t peak = 0;
#pragma unroll
  for (const Sixteen& values : kept) peak = max(peak, values.peak());
#pragma unroll 1
  for (int round = kKeptRounds; column_of(round) < args.columns; ++round) peak = max(peak, load(round).peak());
  peaks[threadIdx.x / 32] = __reduce_max_sync(kFullWarp, peak);
  __syncthreads();
  const float scale = row_scale(__reduce_max_sync(kFullWarp, peaks[lane % (kThreads / 32)]),
                                kType == InputType::kFp8 ? kE4m3Max : kE4m3Max * kE2m1Max);
  const float factor = 1 / scale;
  const auto store = [&](int round, const Sixteen& values) {
    if constexpr (kType == InputType::kFp8) {
      store_fp8<kNative>(args, column_of(round), values, factor);
    } else {
      store_nvfp4<kNative>(args, column_of(round), values, factor);
    }
  };
#pragma unroll
  for (int round = 0; round < kKeptRounds; ++round) {
    if (column_of(round) < args.out_columns) store(round, kept[round]);
  }
#pragma unroll 1
  for (int round = kKeptRounds; column_of(round) < args.out_columns; ++round) store(round, load(round));
  if (threadIdx.x == 0) args.out_scales[own_row()] = token * scale;
}

}  // namespace

KernelShape<QuantizeArgs> quantize_kernel(InputType type, bool native, int columns) {
  using enum InputType;
  if (type == kNvfp4) return {native ? quantize<kNvfp4, true, 1> : quantize<kNvfp4, false, 1>, kThreads};
  if (!native) return {quantize<kFp8, false, 1>, kThreads};
  return {columns > kThreads * Sixteen::kCols ? quantize<kFp8, true, 4> : quantize<kFp8, true, 1>, kThreads};
}

}  // namespace lockstep::cuda
