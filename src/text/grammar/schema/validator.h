#pragma once

#include <string>
#include <string_view>

#include "text/grammar/schema/reader.h"

namespace lockstep::grammar {

// Why `text` is not JSON that meets the schema, or nothing if it is. It shares only the formulas with the grammar.
std::string find_violation(const Schema& schema, std::string_view text);

}  // namespace lockstep::grammar
