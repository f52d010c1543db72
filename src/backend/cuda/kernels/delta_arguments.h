// The gated delta rule.
#pragma once

#include "backend/cuda/kernels/arguments.h"
#include "backend/cuda/plan/delta_plan.h"
#include "backend/cuda/plan/product_plan.h"

namespace lockstep::cuda {

inline constexpr int kDeltaRecordBytes = 14720;

inline constexpr int kDeltaBlocksPerSm = 2;

struct DeltaArgs {
  uint64_t* stamp = nullptr;
  DeltaShape shape;
  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* decay_bias = nullptr;
  NormArgs output_norm;
  const Bf16* projected = nullptr;
  int projected_stride = 0;
  Bf16* out = nullptr;
  int out_stride = 0;
  uint8_t* layer = nullptr;  // in slot 0
  int64_t slot_bytes = 0;
  const DeltaRun* runs = nullptr;
  const DeltaRecord* records = nullptr;
  uint8_t* prepared = nullptr;  // [record][value head]
  int runs_at_once = 0;
  bool beside_chain = false;  // every block starts long before its inputs are ready
};

// The grid is (value heads, records).
KernelShape<DeltaArgs> delta_records_kernel();
// The grids are (value heads, runs). The first takes the runs with records, and the second the others.
KernelShape<DeltaArgs> delta_scan_kernel();
KernelShape<DeltaArgs> delta_step_kernel();

}  // namespace lockstep::cuda
