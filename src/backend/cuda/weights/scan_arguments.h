// Hashing a matrix that resides on the GPU, and looking for values that are not finite.
#pragma once

#include "backend/cuda/runtime/arguments.h"
#include "formats/matrix_view.h"

namespace lockstep::cuda {

struct ScanSums {
  unsigned long long hash = 0;  // NOLINT(google-runtime-int): the type of atomicAdd
  unsigned not_finite = 0;
};

struct ValueScanArgs {
  uint64_t* stamp = nullptr;
  MatrixView matrix;
  int64_t units = 0;         // of kHashUnitBytes, as a file would hold it
  ScanSums* sums = nullptr;  // zeroed
};

// Any grid of whole warps.
Kernel<ValueScanArgs> value_scan_kernel();

}  // namespace lockstep::cuda
