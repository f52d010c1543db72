// The chain whose links all expand their weights to BF16.
#include "backend/cuda/gemm/gemv_block.cuh"

namespace lockstep::cuda {
namespace {

__global__ void __maxnreg__(kChainRegisters) product_chain(const __grid_constant__ ChainArgs args) {
  run_chain<void>(args);
}

}  // namespace

Kernel<ChainArgs> chain_kernel() { return product_chain; }

}  // namespace lockstep::cuda
