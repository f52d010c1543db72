// What the target that is being compiled has, for the few places where kernels differ. Host code asks GpuFeatures.
#pragma once

namespace lockstep::cuda {

// Ampere and Ada lack TMA, clusters, dependent launch and a few small instructions, all of which came with sm_90.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kIsAmpere = true;
#else
inline constexpr bool kIsAmpere = false;
#endif

}  // namespace lockstep::cuda
