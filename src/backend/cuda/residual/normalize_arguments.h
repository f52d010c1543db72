// The arguments of the RMSNorm kernel.
#pragma once

#include "backend/cuda/residual/arguments.h"

namespace lockstep::cuda {

// Which of NormalizeArgs' three is added to the residual. kRows also stands for none.
enum class Addend : uint8_t { kRows, kExperts, kPartials };

// Runs of four columns that a thread has at a time. They keep about 100 bytes of its loads in flight.
LOCKSTEP_HOST_DEVICE constexpr int normalize_pieces(Addend addend) {
  return addend == Addend::kRows ? 4 : addend == Addend::kExperts ? 2 : 1;
}

// The inputs of a native FP8 GEMM, as its quantiser would write them.
struct Fp8Rows {
  uint8_t* codes = nullptr;
  int columns = 0;  // 0 if they are not wanted
  float* scales = nullptr;
};

struct NormalizeRowsArgs : NormalizeArgs {
  Fp8Rows quantized;              // only if the block's pieces cover a row in one round
  bool streams_residual = false;  // it will not stay in L2, so it should not push out the rows that do
};

Kernel<NormalizeRowsArgs> normalize_kernel(Addend addend);

}  // namespace lockstep::cuda
