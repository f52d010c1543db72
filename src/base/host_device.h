#pragma once

// Marks a function that both the host and CUDA kernels call, so that they share one definition.
#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif
