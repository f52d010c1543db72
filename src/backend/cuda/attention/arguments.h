// The arguments of the GQA kernels, for layers that keep their KV cache in pages or, with a sliding window, in a ring.
#pragma once

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

struct AttentionArgs {
  uint64_t* stamp = nullptr;
  AttentionShape shape;
  KvType kv_type = KvType::k16Bit;
  NormArgs query_norm;
  NormArgs key_norm;
  NormArgs value_norm;
  const float* frequencies = nullptr;
  const float* sinks = nullptr;             // for each head, if there are any
  const int32_t* rope_positions = nullptr;  // [row][axis]; null when every row turns by its cache index
  const Bf16* projected_queries = nullptr;
  const Bf16* projected_keys = nullptr;  // with the values after them
  int query_stride = 0;
  int key_stride = 0;
  Bf16* out = nullptr;
  int out_stride = 0;
  Bf16* queries = nullptr;   // the rotated queries of prefill runs, laid out like `out`
  uint8_t* layer = nullptr;  // in page or slot 0
  int64_t entry_bytes = 0;
  uint8_t* staging = nullptr;
  const int32_t* pages = nullptr;
  const AttentionItem* items = nullptr;
  const AttentionToken* tokens = nullptr;
  float* partials = nullptr;
};

// The grid is (items * KV heads * column blocks). decode_attention has one column block.
KernelShape<AttentionArgs> decode_attention_kernel(int head_size);
KernelShape<AttentionArgs> value_pass_kernel(int head_size, int columns);
KernelShape<AttentionArgs> mma_prefill_kernel(int head_size);
KernelShape<AttentionArgs> wgmma_prefill_kernel(int head_size, KvType type);
// The grid is (split tiles * KV heads, rows of a tile).
KernelShape<AttentionArgs> attention_reduce_kernel(int head_size);
// The grid is (tokens).
KernelShape<AttentionArgs> attention_inputs_kernel(int head_size);

}  // namespace lockstep::cuda
