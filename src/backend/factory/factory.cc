#include "backend/factory/factory.h"

#include <filesystem>
#include <fstream>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "base/log.h"

#ifdef LOCKSTEP_WITH_CUDA
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/runtime/device.h"
#include "backend/cuda/runtime/inventory.h"
#endif

namespace lockstep {
namespace {

// Asks the system and not CUDA, which may be the very thing that is missing. WSL2 shows its GPUs as /dev/dxg.
bool has_nvidia_gpu() {
  std::error_code error;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", error)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return std::filesystem::exists("/dev/nvidiactl", error) || std::filesystem::exists("/dev/dxg", error);
}

}  // namespace

std::string cuda_obstacle([[maybe_unused]] std::optional<int> gpu) {
#ifdef LOCKSTEP_WITH_CUDA
  return cuda::device_obstacle(gpu);
#else
  return "this program was built without CUDA";
#endif
}

std::vector<int> usable_gpus() {
  std::vector<int> gpus;
  for (int gpu = 0; gpu < kMaxStages; ++gpu) {
    if (cuda_obstacle(gpu).empty()) gpus.push_back(gpu);
  }
  return gpus;
}

std::vector<std::string> describe_gpus() {
#ifdef LOCKSTEP_WITH_CUDA
  return cuda::describe_devices();
#else
  return {"none: " + cuda_obstacle()};
#endif
}

bool has_fp8_tensor_cores([[maybe_unused]] const BackendOptions& options) {
#ifdef LOCKSTEP_WITH_CUDA
  if (options.device == Device::kCpu || options.device == Device::kReference) return false;
  if (options.instruction_set == InstructionSet::kPortable) return false;
  return cuda_obstacle(options.gpu).empty() && cuda::multiplies_fp8(options.gpu);
#else
  return false;
#endif
}

std::unique_ptr<Backend> make_backend(const BackendOptions& options) {
  if (options.threads < 0) fail<UsageError>("the number of threads cannot be {}", options.threads);
  const int bits = options.activation_bits;
  if (bits != 16 && bits != 8 && bits != 4) fail<UsageError>("activations have 16, 8 or 4 bits, not {}", bits);
  if (bits != 16 && (options.device == Device::kCpu || options.device == Device::kReference)) {
    fail<UsageError>("only the CUDA back end offers {}-bit activations", bits);
  }
  if (options.device == Device::kReference) return make_reference_backend(options.threads);
  if (options.device != Device::kCpu) {
    const std::string obstacle = cuda_obstacle(options.gpu);
#ifdef LOCKSTEP_WITH_CUDA
    if (obstacle.empty()) return make_cuda_backend(options);
#endif
    if (options.device == Device::kCuda) fail("cannot use CUDA: {}", obstacle);
    if (bits != 16) fail("only the CUDA back end offers {}-bit activations, and {}", bits, obstacle);
    log_line(has_nvidia_gpu() ? LogLevel::kWarning : LogLevel::kInfo, "using the CPU and no GPU: " + obstacle);
  }
  return make_cpu_backend(options);
}

}  // namespace lockstep
