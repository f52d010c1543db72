#include "backend/cuda/runtime/inventory.h"

#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/handles.h"
#include "base/error.h"
#include "base/units.h"

namespace lockstep::cuda {
namespace {

std::string version_name(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

}  // namespace

std::vector<std::string> describe_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) return {"none: " + device_obstacle({})};
  int driver = 0;
  cudaDriverGetVersion(&driver);
  std::vector<std::string> lines = {
      fmt::format("driver for CUDA {}, program built with {}", version_name(driver), version_name(CUDART_VERSION))};
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp card{};
    cudaGetDeviceProperties(&card, device);
    const std::string obstacle = device_obstacle(device);
    lines.push_back(fmt::format("cuda:{} is {}, compute capability {}.{}, {} SMs, {}{}{}", device, card.name,
                                card.major, card.minor, card.multiProcessorCount, format_bytes(card.totalGlobalMem),
                                obstacle.empty() ? "" : "; unusable: ", obstacle));
  }
  return lines;
}

}  // namespace lockstep::cuda
