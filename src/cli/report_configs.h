#pragma once

#include <string_view>

namespace lockstep {

// The text of bench/configs/NAME.json, for the few that `report` makes twins of.
std::string_view built_in_config(std::string_view name);

}  // namespace lockstep
