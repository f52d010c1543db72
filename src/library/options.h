#pragma once

#include <string>
#include <string_view>

#include "lockstep/llm.h"
#include "session/session.h"

namespace lockstep {

// Both throw std::invalid_argument, naming the option.
SessionOptions session_options(const std::string& model, const LlmOptions& options);
LlmOptions parse_llm_options(std::string_view json);

}  // namespace lockstep
