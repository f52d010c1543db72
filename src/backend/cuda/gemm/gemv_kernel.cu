// The chain whose matrices all expand their weights to BF16.
#include "backend/cuda/gemm/gemv_block.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __maxnreg__(kGemvRegisters) fused_gemv(const __grid_constant__ GemvArgs args) { run_gemv<void>(args); }

}  // namespace

Kernel<GemvArgs> gemv_kernel() { return fused_gemv; }

}  // namespace lockstep::cuda
