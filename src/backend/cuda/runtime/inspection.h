// What checks and benchmarks do outside a step. These calls allocate and wait.
#pragma once

#include "backend/cuda/runtime/resources.h"

namespace lockstep::cuda {

void upload_rows(Gpu& gpu, std::span<const float> values, DeviceRows& rows);
std::vector<float> download_rows(Gpu& gpu, const DeviceRows& rows);

// Bytes per second, the best of several passes over as much as 4 GiB.
double measure_read_rate(Gpu& gpu, int64_t free_bytes);

}  // namespace lockstep::cuda
