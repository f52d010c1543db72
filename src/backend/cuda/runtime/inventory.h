#pragma once

#include <string>
#include <vector>

namespace lockstep::cuda {

// For bug reports: the driver, and a line for each visible GPU. It makes no context, and names no serial number.
std::vector<std::string> describe_devices();

}  // namespace lockstep::cuda
