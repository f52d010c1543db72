// Merges the partial rows of tiles whose KV splits ran in separate blocks, first split to last, then normalises and
// gates them. A block takes one row of one tile, and a thread two of its columns.
#include "backend/cuda/attention/inputs.cuh"
#include "backend/cuda/attention/softmax.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __maxnreg__(64) attention_reduce(const __grid_constant__ AttentionArgs args) {
  constexpr int kBatch = 10;
  const AttentionShape& shape = args.shape;
  // Lets the output GEMM load its weights during attention.
  allow_next_kernel();
  const AttentionItem item = args.items[blockIdx.x / shape.kv_heads];
  const int kv_head = blockIdx.x % shape.kv_heads;
  const int group = shape.heads / shape.kv_heads;
  const int row = blockIdx.y;
  const int column = 2 * threadIdx.x;
  if (row >= item.tokens * group) return;
  const int step_row = item.first_row + row / group;
  const int head = kv_head * group + row % group;
  const Bf16* gate = ProjectedRow(args, step_row).gate(head) + column;
  const float* partial = partial_row(args, item, kv_head, 0, row);
  const auto stride = static_cast<int>(partial_row(args, item, kv_head, 1, row) - partial);
  const float sink = sink_of(args.sinks, head);
  wait_for_previous_kernel(args.stamp);

  const uint32_t gates = shape.gated ? *reinterpret_cast<const uint32_t*>(gate) : 0;
  float largest = kNoScore;
  float weight_sum = 0;
  float2 total = {};
#pragma unroll 1
  for (int left = item.parts; left > 0; left -= kBatch, partial += kBatch * stride) {
    float2 scalars[kBatch];
    float2 weighted[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float* part = partial + min(b, left - 1) * stride;
      scalars[b] = __ldcg(reinterpret_cast<const float2*>(part + shape.head_size));
      weighted[b] = __ldcg(reinterpret_cast<const float2*>(part + column));
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      // Selects, not a branch: the compiler would sink each load into the branch, and their latencies would add up.
      const SplitMerge merge(largest, scalars[b].x);
      const float3 merged = {merge(total.x, weighted[b].x), merge(total.y, weighted[b].y),
                             merge(weight_sum, scalars[b].y)};
      total = {b < left ? merged.x : total.x, b < left ? merged.y : total.y};
      weight_sum = b < left ? merged.z : weight_sum;
    }
  }
  *reinterpret_cast<uint32_t*>(args.out + int64_t{step_row} * args.out_stride + head * shape.head_size + column) =
      finish_pair(total, with_sink(weight_sum, largest, sink), shape.gated, gates);
}

}  // namespace

KernelShape<AttentionArgs> attention_reduce_kernel(int head_size) { return {attention_reduce, head_size / 2}; }

}  // namespace lockstep::cuda
