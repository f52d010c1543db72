// The gated delta rule. Each kernel has two forms: for one decay per head (Gated DeltaNet) and per key channel (KDA).
#pragma once

#include "backend/cuda/delta/plan.h"
#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

inline constexpr int kDeltaBlocksPerSm = 2;
// The blocks of a cluster, which share out one head's value columns in a scan.
inline constexpr int kDeltaScanBlocks = 2;

// Some columns of the step's rows.
struct DeltaColumns {
  const Bf16* first = nullptr;
  int stride = 0;
};

struct DeltaArgs {
  uint64_t* stamp = nullptr;
  DeltaShape shape;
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
  uint8_t* prepared = nullptr;  // [record][value head]
  int stages = 0;               // the records that a scan holds in shared memory
  int runs_at_once = 0;
  bool beside_gemv = false;  // all blocks fit on the SMs beside a fused GEMV, so all start early
};

// The grid is (value heads, records).
KernelShape<DeltaArgs> delta_records_kernel(bool per_channel);
// For the runs with records. The grid is (kDeltaScanBlocks * value heads, runs).
KernelShape<DeltaArgs> delta_scan_kernel(bool per_channel, int stages);
int delta_scan_stages(bool per_channel, int shared_bytes);
// For the other runs. The grid is (value heads, runs).
KernelShape<DeltaArgs> delta_decode_kernel(bool per_channel);

}  // namespace lockstep::cuda
