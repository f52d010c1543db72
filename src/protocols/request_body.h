#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace lockstep {

// Reads half a surrogate pair as U+FFFD. An Error names `source`.
Json parse_request_json(std::string text, std::string_view source);

// The same for bytes as clients and editors really write them, with a BOM or in UTF-16. Else a 400.
Json parse_request_body(std::string bytes);

}  // namespace lockstep
