#pragma once

#include <string>
#include <vector>

#include "backend/diagnostics.h"
#include "base/json.h"

namespace lockstep {

struct Profile {
  int steps = 0;
  std::vector<OperationTime> operations;
};

// Puts each operation's share of a mean step into `row`, and returns a table of them for people.
std::string add_profile(const Profile& profile, double read_ceiling, Json& row);

}  // namespace lockstep
