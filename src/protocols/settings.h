#pragma once

#include <string>
#include <vector>

#include "protocols/routes.h"

// The request fields that every generating route reads alike.
namespace lockstep {

// Sampling, seed, stop tokens, cache salt and the reply's length. The caller adds the prompt.
Request read_settings(const ApiCall& call);

// The most tokens of a reply, under whichever name.
Field length_limit(const Field& body);

std::vector<std::string> read_stop_strings(const Field& body);

}  // namespace lockstep
