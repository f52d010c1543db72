#include "backend/cuda/runtime/device.h"

#include <unistd.h>

#include <cerrno>

#include "backend/cuda/runtime/features.h"
#include "backend/cuda/runtime/handles.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

// cudaSetDevice cannot restore "no GPU": it would create a context on GPU 0, which takes memory there.
struct ContextCalls {
  decltype(&cuCtxGetCurrent) get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

std::string driver_obstacle(cudaError_t status) {
  constexpr const char* kControlFile = "/dev/nvidiactl";
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed, or its libcuda.so.1 is not on the library path";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver supports CUDA {}.{}, and this program needs {}; update the driver",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (access(kControlFile, R_OK | W_OK) != 0 && errno != ENOENT) {
    return fmt::format("this user may not open {}", kControlFile);
  }
  if (status == cudaErrorNoDevice) return "no GPU is visible; see CUDA_VISIBLE_DEVICES and nvidia-smi";
  return cudaGetErrorString(status);
}

}  // namespace

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "naming itself");
  return device;
}

std::string device_obstacle(std::optional<int> device) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) return driver_obstacle(status);
  const int index = device ? *device : current_device();
  if (index >= count) return fmt::format("there is no cuda:{}, as the last visible GPU is cuda:{}", index, count - 1);
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, index); status != cudaSuccess) {
    return cudaGetErrorString(status);
  }
  try {
    generation_of(10 * properties.major + properties.minor, properties.name);
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

bool multiplies_fp8(std::optional<int> device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device ? *device : current_device()), "describing itself");
  return (generation_of(10 * properties.major + properties.minor, properties.name).instructions & kFp8Wgmma) != 0;
}

// Destructors open scopes too, so a lost device is left for the next checked call to report.
DeviceScope::DeviceScope(int device) {
  context_calls().get(&previous_);
  cudaSetDevice(device);
}

DeviceScope::~DeviceScope() { context_calls().set(previous_); }

}  // namespace lockstep::cuda
