// The gated delta rule. Each kernel has two forms: for one decay per head (Gated DeltaNet) and per key channel (KDA).
#pragma once

#include "backend/cuda/delta/plan.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// Some columns of the step's rows.
struct DeltaColumns {
  const Bf16* first = nullptr;
  int stride = 0;
};

struct DeltaArgs {
  uint64_t* stamp = nullptr;
  DeltaShape shape;
  int group = 0;                // the value heads of a key head
  uint32_t key_reciprocal = 0;  // 2^31 over the divisor that gives a value head its key head, rounded up
  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* decay_bias = nullptr;
  NormArgs output_norm;
  DeltaColumns qkv;
  DeltaColumns z;
  DeltaColumns a;
  DeltaColumns b;
  Bf16* out = nullptr;
  int out_stride = 0;
  uint8_t* layer = nullptr;  // in slot 0
  int64_t slot_bytes = 0;
  const DeltaRun* runs = nullptr;
  const DeltaRecord* records = nullptr;
  uint8_t* recorded_rows = nullptr;   // [record][key head]
  uint8_t* recorded_terms = nullptr;  // [record][value head]
  int stages = 0;                     // the records that a scan holds in shared memory
  int output_buffers = 0;
  DecodeStart start = DecodeStart::kAfterGemm;
};

// The grid is (key heads * blocks for each, records).
KernelShape<DeltaArgs> delta_records_kernel(bool per_channel);
// For the runs with records. The grid is (delta_scan_blocks * value heads, runs).
KernelShape<DeltaArgs> delta_mma_scan_kernel(bool per_channel, int stages, int blocks);
KernelShape<DeltaArgs> delta_wgmma_scan_kernel(bool per_channel, int stages);
// For the other runs. The grid is (value heads, runs).
KernelShape<DeltaArgs> delta_decode_kernel(bool per_channel, bool is_wide);

}  // namespace lockstep::cuda
