#include "backend/devices.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "base/error.h"

#ifdef LOCKSTEP_WITH_CUDA
#include "backend/cuda/cuda_backend.h"
#endif

namespace lockstep {

std::string cuda_obstacle() {
#ifdef LOCKSTEP_WITH_CUDA
  return cuda_device_obstacle();
#else
  return "this program was built without CUDA";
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
    const std::string obstacle = cuda_obstacle();
#ifdef LOCKSTEP_WITH_CUDA
    if (obstacle.empty()) return make_cuda_backend(options);
#endif
    if (options.device == Device::kCuda) fail("cannot use CUDA: {}", obstacle);
    if (bits != 16) fail("only the CUDA back end offers {}-bit activations, and {}", bits, obstacle);
  }
  return make_cpu_backend(options);
}

}  // namespace lockstep
