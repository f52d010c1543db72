// Copies of the normalised rows that the LM head will read, now or in a later step. A block takes one row.
#include "backend/cuda/runtime/arithmetic.cuh"
#include "backend/cuda/sampling/arguments.h"

namespace lockstep::cuda {
namespace {

__device__ void copy_row(const Bf16* rows, const TokenScales& scales, int row, int stride, Bf16* copies,
                         float* copy_scales, int copy) {
  const auto* from = reinterpret_cast<const uint4*>(rows + int64_t{row} * stride);
  auto* to = reinterpret_cast<uint4*>(copies + int64_t{copy} * stride);
  for (int i = threadIdx.x; i < stride / 8; i += blockDim.x) to[i] = from[i];
  if (threadIdx.x < blockDim.x - 32) return;
  const float scale = token_scale(scales, row, threadIdx.x % 32);
  if (threadIdx.x % 32 == 0) copy_scales[copy] = scale;
}

__global__ void hold_rows(const __grid_constant__ HoldArgs args) {
  const RowHold hold = args.holds[blockIdx.x];
  wait_then_allow_next(args.stamp);
  copy_row(args.rows, args.token_scales, hold.row, args.stride, args.held, args.held_scales, hold.place);
}

__global__ void select_rows(const __grid_constant__ SelectArgs args) {
  const int row = args.outputs[blockIdx.x].row;
  const bool is_held = row < 0;
  wait_then_allow_next(args.stamp);
  copy_row(is_held ? args.held : args.rows, is_held ? TokenScales{.ready = args.held_scales} : args.token_scales,
           is_held ? -1 - row : row, args.stride, args.selected, args.selected_scales, blockIdx.x);
}

}  // namespace

Kernel<HoldArgs> hold_kernel() { return hold_rows; }
Kernel<SelectArgs> select_kernel() { return select_rows; }

}  // namespace lockstep::cuda
