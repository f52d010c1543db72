#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/devices.h"

namespace lockstep {

std::unique_ptr<Backend> make_backend(const BackendOptions& options);

// Why the CUDA back end cannot run here; empty when it can.
std::string cuda_obstacle(std::optional<int> gpu = {});

// CUDA's numbers for the visible GPUs that have no such obstacle.
std::vector<int> usable_gpus();
// For bug reports: a line for the driver and for each visible GPU, or why there is none.
std::vector<std::string> describe_gpus();

// Whether the back end of these options would multiply FP8 activations on FP8 tensor cores.
bool has_fp8_tensor_cores(const BackendOptions& options);

}  // namespace lockstep
