#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/json.h"

namespace lockstep {

// Null if `object` is no object or lacks the key.
const Json& json_field(const Json& object, const char* key);
// These throw if the value is there and of another type.
bool json_flag(const Json& object, const char* key, bool otherwise = false);
std::string json_text(const Json& object, const char* key, const char* otherwise = "");

}  // namespace lockstep
