#pragma once

#include <cstdint>
#include <string>

namespace lockstep {

// What a response depends on besides the model and the request's body.
struct Stamp {
  std::string id;       // the ids of the response, its items and its tool calls derive from this
  int64_t created = 0;  // Unix time, and the date for a chat template that prints one
  uint64_t seed = 0;    // for a request that names none
  int tenant = 0;       // tenants never share cached prefixes
};

}  // namespace lockstep
