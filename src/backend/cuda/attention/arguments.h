// Attention over pages or a ring.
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
  const Bf16* projected = nullptr;
  int projected_stride = 0;
  Bf16* out = nullptr;
  int out_stride = 0;
  Bf16* queries = nullptr;   // of prefill runs, rotated, in rows like those of `out`
  uint8_t* layer = nullptr;  // in page or slot 0
  int64_t entry_bytes = 0;
  uint8_t* staging = nullptr;
  const int32_t* pages = nullptr;
  const AttentionItem* items = nullptr;
  const AttentionToken* tokens = nullptr;
  float* partials = nullptr;
};

// The grid is (items * key heads * the blocks that share a tile's columns).
KernelShape<AttentionArgs> decode_attention_kernel(int head_size);
KernelShape<AttentionArgs> mma_prefill_kernel(int head_size);
KernelShape<AttentionArgs> wgmma_prefill_kernel(int head_size);
// The grid is (tiles * key heads, rows).
KernelShape<AttentionArgs> attention_reduce_kernel(int head_size);
// The grid is (tokens).
KernelShape<AttentionArgs> attention_inputs_kernel(int head_size);

}  // namespace lockstep::cuda
