#pragma once

#include <string>

#include "base/json.h"

namespace lockstep {

// JSON as clients and editors really write it: with a BOM, in UTF-16, or with half a surrogate pair. Else a 400.
Json parse_request_body(std::string bytes);

}  // namespace lockstep
