#pragma once

#include <string>
#include <vector>

namespace lockstep {

struct ChildResult {
  std::string output;   // stdout and stderr together
  std::string failure;  // such as "exit status 1"; empty on success
  double seconds = 0;
};

// Runs this program again, so that a crash or a hang leaves the caller standing.
ChildResult run_self(const std::vector<std::string>& arguments, int time_limit_seconds);

}  // namespace lockstep
