// The prologue of prefill attention: RMSNorm of each head, RoPE, and the cache write. A block takes one token, and its
// warps take turns at the heads. Decode does the same inside its own kernel, with the same code from inputs.cuh.
#include "backend/cuda/attention/inputs.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kWarps = 4;

template <int kSize>
__global__ void __launch_bounds__(32 * kWarps) attention_inputs(const __grid_constant__ AttentionArgs args) {
  __shared__ __align__(16) float exchange[kWarps][kSize];
  const AttentionToken token = args.tokens[blockIdx.x];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const ProjectedRow row(args, token.row);
  const int queries = token.has_query != 0 ? args.shape.heads : 0;
  Rotation<kSize> rotation(args, lane);
  rotation.turn_to(token.row, token.position);
  wait_then_allow_next(args.stamp);
  // A warp loads one head at a time, too little to keep memory busy, so prefetch all but the gates.
  if (warp == 0) {
    for (int head = lane; head < queries; head += 32) prefetch_to_l2(row.query(head), 2 * kSize);
    if (lane == 0) prefetch_to_l2(row.key(0), 4 * args.shape.kv_heads * kSize);
  }
  for (int head = warp; head < queries; head += kWarps) {
    Head<kSize> query(row.query(head), lane);
    query.normalize(args.query_norm, lane);
    rotation.apply(query, exchange[warp]);
    query.store(args.queries + int64_t{token.row} * args.out_stride + head * kSize, lane);
  }
  for (int head = warp; head < args.shape.kv_heads; head += kWarps) {
    Head<kSize> key(row.key(head), lane);
    Head<kSize> value(row.value(head), lane);
    key.normalize(args.key_norm, lane);
    rotation.apply(key, exchange[warp]);
    key.store(cache_row(args, token.home, token.position, head, false), lane);
    value.normalize(args.value_norm, lane);
    value.make_finite();
    value.store(cache_row(args, token.home, token.position, head, true), lane);
  }
}

}  // namespace

KernelShape<AttentionArgs> attention_inputs_kernel(int head_size) {
  return for_head_size(head_size, [](auto size) {
    return KernelShape<AttentionArgs>{attention_inputs<size>, 32 * kWarps};
  });
}

}  // namespace lockstep::cuda
