#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace lockstep {

inline constexpr int kMaxStages = 64;

enum class Device : uint8_t { kAuto, kCpu, kCuda, kReference };
enum class InstructionSet : uint8_t { kBest, kPortable, kAvx2, kAvx512 };

// Only the kind of device and `activation_bits` can change a bit of the results.
struct BackendOptions {
  Device device = Device::kAuto;
  int threads = 0;  // 0 uses every core
  InstructionSet instruction_set = InstructionSet::kBest;
  int planned_sms = 0;       // plans GPU grids as if the card had this many multiprocessors; 0 uses the real number
  int activation_bits = 16;  // from 8 down FP8 matrices meet FP8 activations, and at 4 NVFP4 ones meet NVFP4
  std::optional<int> gpu;    // CUDA's number for it; unset, the one that the calling thread has selected
  // A model may be split by layers into stages, each with a back end of its own. make_backend makes only the first.
  int stages = 0;         // 0 is one for each of `gpus`, or else as few as the model needs
  std::vector<int> gpus;  // of those stages, if they were named; one GPU may have several
};

// In the order of Device.
std::vector<std::string> device_names();
// `name` is one of those, cuda:N or a list such as cuda:0,1. Throws UsageError.
void select_device(std::string_view name, BackendOptions& options);

}  // namespace lockstep
