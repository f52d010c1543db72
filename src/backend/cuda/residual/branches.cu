// Elementwise scaling and soft caps, and Gemma's branches, whose output is normalised before it joins the residual. A
// thread takes four of every 1,024 columns. A branch's squares are added in that order, then pairwise across a warp,
// then warp by warp. The residual's own RMSNorm keeps the order of target.cuh.
#include "backend/cuda/residual/target.cuh"

namespace lockstep::cuda {
namespace {

template <class Change>
__device__ void change_elements(const ElementArgs& args, Change change) {
  wait_then_allow_next(args.stamp);
  const int64_t at = int64_t{blockIdx.x} * kResidualColumns + 4 * threadIdx.x;
  if (at >= args.count) return;
  const float4 x = load_four(args.values + at);
  store_floats(args.values + at, {change(x.x), change(x.y), change(x.z), change(x.w)});
}

__global__ void scale(const __grid_constant__ ElementArgs args) {
  change_elements(args, [factor = args.operand](float x) { return x * factor; });
}

__global__ void soft_cap(const __grid_constant__ ElementArgs args) {
  change_elements(args, [cap = args.operand](float x) { return cap * tanhf(x / cap); });
}

constexpr int kWarps = kResidualThreads / 32;

// Leaves each warp's share of a row's squares. The loads of a whole row are in flight together.
__device__ void add_squares(const float* row, int width, float (&warp_sums)[kWarps]) {
  constexpr int kLoads = 6;
  float sum = 0;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < width; first += kLoads * kResidualColumns) {
    float4 x[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) x[i] = load_within(row, first + i * kResidualColumns, width);
#pragma unroll
    for (const float4 four : x) sum += sum_of_squares(four);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
}

__device__ float scale_from(const float (&warp_sums)[kWarps], int width, float epsilon) {
  float sum = 0;
#pragma unroll
  for (const float part : warp_sums) sum += part;
  return inverse_rms(sum, width, epsilon);
}

__global__ void __launch_bounds__(kResidualThreads) merge_branches(const __grid_constant__ MergeArgs args) {
  __shared__ float warp_sums[2][kWarps];
  allow_next_kernel();
  for (int column = 32 * threadIdx.x; column < args.width; column += 32 * kResidualThreads) {
    prefetch_line(args.norm.weight + column);
    prefetch_line(args.other_norm.weight + column);
  }
  float* branch = args.branch + int64_t{blockIdx.x} * args.width;
  const float* other = args.other + int64_t{blockIdx.x} * args.width;
  wait_for_previous_kernel(args.stamp);
  add_squares(branch, args.width, warp_sums[0]);
  add_squares(other, args.width, warp_sums[1]);
  __syncthreads();
  const float scale = scale_from(warp_sums[0], args.width, args.norm.epsilon);
  const float other_scale = scale_from(warp_sums[1], args.width, args.other_norm.epsilon);
  for (int column = 4 * threadIdx.x; column < args.width; column += kResidualColumns) {
    store_floats(branch + column,
                 load_four(branch + column) * scale * load_four(args.norm.weight + column) +
                     load_four(other + column) * other_scale * load_four(args.other_norm.weight + column));
  }
}

// In decode several blocks share a row. Each adds up all of the branch's squares, which is quicker than a grid barrier.
__global__ void __launch_bounds__(kResidualThreads) add_branch(const __grid_constant__ AddBranchArgs args) {
  extern __shared__ float shared_sums[];
  __shared__ float warp_sums[kWarps];
  allow_next_kernel();
  const ResidualTarget& target = args.target;
  const int token = blockIdx.x;
  const int width = target.width;
  const float* branch = args.branch + int64_t{token} * width;
  const float* row = target.residual + int64_t{token} * width;
  float* group_sums = group_sums_of(target, token, shared_sums);
  int column = blockIdx.y * kResidualColumns + 4 * threadIdx.x;
  float4 branch_weight = load_within(args.branch_norm.weight, column, width);
  float4 weight = load_within(target.norm.weight, column, width);
  wait_for_previous_kernel(args.stamp);
  float4 update = load_within(branch, column, width);
  float4 residual = load_within(row, column, width);
  add_squares(branch, width, warp_sums);
  __syncthreads();
  const float scale = scale_from(warp_sums, width, args.branch_norm.epsilon);
  while (warp_has_columns(column, width)) {
    store_residual(target, token, column, (residual + update * scale * branch_weight) * args.factor, weight,
                   group_sums);
    column += gridDim.y * kResidualColumns;
    branch_weight = load_within(args.branch_norm.weight, column, width);
    weight = load_within(target.norm.weight, column, width);
    update = load_within(branch, column, width);
    residual = load_within(row, column, width);
  }
  if (target.square_sums == nullptr) store_scale(target, token, group_sums);
}

}  // namespace

Kernel<ElementArgs> scale_kernel() { return scale; }
Kernel<ElementArgs> soft_cap_kernel() { return soft_cap; }
Kernel<MergeArgs> merge_branches_kernel() { return merge_branches; }
Kernel<AddBranchArgs> add_branch_kernel() { return add_branch; }

}  // namespace lockstep::cuda
