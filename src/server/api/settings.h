#pragma once

#include <initializer_list>
#include <string_view>

#include "server/api/routes.h"

// The request fields that every generating route reads alike.
namespace lockstep {

// Sampling, seed, stop tokens and cache salt. The caller adds the prompt and the reply's length.
Request read_settings(const ApiCall& call);

// A string or a list of strings.
std::vector<std::string> read_stop_strings(const Field& stop);

// Refuses a body that sets any of these fields: ignoring one would give a result that was not asked for.
void refuse_unsupported(const Field& body, std::initializer_list<std::string_view> names);

}  // namespace lockstep
