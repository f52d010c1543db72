// The fused GEMV for two token tiles, and matrices whose weights are all expanded to BF16.
// gemv_block.cuh describes it.
#include "backend/cuda/gemm/gemv_block.cuh"

namespace lockstep::cuda {
namespace {

template <PackingSet kPackings>
__global__ void __maxnreg__(kGemvRegisters) wide_fused_gemv(const __grid_constant__ GemvArgs args) {
  run_gemv<2, void, kPackings>(args);
}

}  // namespace

Kernel<GemvArgs> wide_gemv_kernel(bool has_codebooks) {
  return has_codebooks ? wide_fused_gemv<kAnyPacking> : wide_fused_gemv<kWithoutCodebooks>;
}

}  // namespace lockstep::cuda
