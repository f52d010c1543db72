// The sampling kernel of steps that want only tokens and their raw logprobs. row_sampler.cuh describes it.
#include "backend/cuda/sampling/row_sampler.cuh"

namespace lockstep::cuda {
namespace {

using namespace row_sampler;

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ SampleArgs args) {
  extern __shared__ uint32_t sets[];
  RowTeam team(args);
  RowSampler(args, team, team.memory<SampleShared>(), sets).run();
  team.leave();
}

}  // namespace

Kernel<SampleArgs> sample_kernel() { return sample; }

}  // namespace lockstep::cuda
