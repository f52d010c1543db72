// The fused GEMV for one token tile, and matrices whose weights are all expanded to BF16. gemv_block.cuh describes it.
#include "backend/cuda/gemm/gemv_block.cuh"

namespace lockstep::cuda {
namespace {

template <PackingSet kPackings>
__global__ void __maxnreg__(kGemvRegisters) fused_gemv(const __grid_constant__ GemvArgs args) {
  run_gemv<1, void, kPackings>(args);
}

}  // namespace

Kernel<GemvArgs> gemv_kernel(bool has_codebooks) {
  return has_codebooks ? fused_gemv<kAnyPacking> : fused_gemv<kWithoutCodebooks>;
}

}  // namespace lockstep::cuda
