// Which GPU the CUDA runtime's calls go to.
#pragma once

#include <cuda.h>

#include <optional>
#include <string>

namespace lockstep::cuda {

// The GPU that the calling thread has selected: the first visible one, unless the host program chose another.
int current_device();

// Why that GPU, or else the current one, cannot be used; empty when it can.
std::string device_obstacle(std::optional<int> device);

// Whether a usable GPU has FP8 tensor cores that the kernels use.
bool multiplies_fp8(std::optional<int> device);

// Selects a GPU for the calling thread, and afterwards restores the host program's choice. The runtime keeps that
// choice for each thread, and a back end is loaded, run and destroyed on different ones.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
};

}  // namespace lockstep::cuda
