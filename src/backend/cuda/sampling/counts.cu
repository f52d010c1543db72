// The token counts that penalties go by. A block takes one update at a time. Counts are whole numbers and halves, so
// their sums are exact in any order.
#include "backend/cuda/runtime/ptx.cuh"
#include "backend/cuda/sampling/arguments.h"
#include "backend/sampling/math.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) count_tokens(const __grid_constant__ CountArgs args) {
  const CountLists lists = *args.lists;
  const auto* updates = reinterpret_cast<const CountUpdate*>(args.pool + lists.first_update);
  wait_then_allow_next(args.stamp);
  for (int index = blockIdx.x; index < lists.updates; index += gridDim.x) {
    const CountUpdate update = updates[index];
    float* counts = args.counts + int64_t{update.place} * args.stride;
    const auto token_at = [&](int at) {
      const TokenId token = args.pool[lists.first_token + update.first_token + at];
      return token >= 0 ? token : args.drawn[-1 - token];
    };
    if (update.restarts != 0) {
      for (int i = threadIdx.x; i < args.stride / 4; i += kThreads) reinterpret_cast<float4*>(counts)[i] = {};
      __syncthreads();
      for (int at = threadIdx.x; at < update.prompt_tokens; at += kThreads) {
        if (const TokenId token = token_at(at); token < args.vocabulary) counts[token] = sampling::kPromptCount;
      }
      __syncthreads();
    }
    for (int at = threadIdx.x; at < update.reply_tokens; at += kThreads) {
      if (const TokenId token = token_at(update.prompt_tokens + at); token < args.vocabulary) {
        atomicAdd(&counts[token], 1.0F);
      }
    }
  }
}

}  // namespace

KernelShape<CountArgs> count_kernel() { return {count_tokens, kThreads}; }

}  // namespace lockstep::cuda
