// Native GEMMs, for --activations: the tensor cores read FP8 or NVFP4 weights and activations without expanding them.
#pragma once

#include "backend/cuda/gemm/arguments.h"

namespace lockstep::cuda {

// A block quantises one row, to a scale that its own largest value sets.
struct QuantizeArgs {
  uint64_t* stamp = nullptr;
  const Bf16* rows = nullptr;
  int stride = 0;
  int columns = 0;
  TokenScales token_scales;
  uint8_t* out = nullptr;
  int out_columns = 0;          // ends in zeros where the matrix is padded
  float* out_scales = nullptr;  // the row's own scale times its token scale
};

// Native rows are FP8 bytes or tiles of Nvfp4Inputs. The others are expanded again to BF16, which is exact.
KernelShape<QuantizeArgs> quantize_kernel(InputType type, bool native, int columns);

struct BlockScaledArgs : GemmTask {
  BlockScaledPlan plan;
  const uint8_t* weights = nullptr;
  const uint8_t* inputs = nullptr;
};

Kernel<BlockScaledArgs> block_scaled_kernel(int tile_tokens);

}  // namespace lockstep::cuda
