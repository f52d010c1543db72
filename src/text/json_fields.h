#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "base/json.h"

namespace lockstep {

// Null if `object` is no object or lacks the key.
const Json& json_field(const Json& object, const char* key);
// These throw if the value is there and of another type.
bool json_flag(const Json& object, const char* key, bool otherwise = false);
std::string json_text(const Json& object, const char* key, const char* otherwise = "");

// Whether `key` is among `keys`, which are separated by spaces.
bool is_listed(std::string_view key, std::string_view keys);
// A setting that is not understood may change the result, so it is never passed over.
[[noreturn]] void refuse_unknown_key(std::string_view key);
// Throws for a member of `object` that is neither listed nor null.
void refuse_other_keys(const Json& object, std::string_view keys);

}  // namespace lockstep
