// The fused GEMV for one token tile, and matrices whose weights are all expanded to BF16. gemv_block.cuh describes it.
#include "backend/cuda/gemm/gemv_block.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __maxnreg__(kGemvRegisters) fused_gemv(const __grid_constant__ GemvArgs args) {
  run_gemv<1, void>(args);
}

}  // namespace

Kernel<GemvArgs> gemv_kernel() { return fused_gemv; }

}  // namespace lockstep::cuda
