#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "engine/engine.h"

namespace lockstep {

// As vLLM sends them: a NumPy file of [tokens, layers, active] in Base64, with bytes for up to 256 experts.
std::string routed_experts_as_npy(std::span<const uint16_t> experts, const RoutingShape& shape);

}  // namespace lockstep
