// Act-order: a matrix whose columns were sorted by group needs its inputs in the same order.
#pragma once

#include "backend/cuda/runtime/arguments.h"

namespace lockstep::cuda {

// out[token][i] = rows[token][order[i]]
struct ReorderArgs {
  uint64_t* stamp = nullptr;
  const Bf16* rows = nullptr;
  int stride = 0;
  int columns = 0;
  const uint16_t* order = nullptr;
  Bf16* out = nullptr;
};

// A block for each token, with shared memory for its row.
Kernel<ReorderArgs> reorder_kernel();

}  // namespace lockstep::cuda
