#pragma once

#include <string_view>

#include "text/grammar/regular/dfa.h"

namespace lockstep::grammar {

// The strings that have the `format` of this name. Null for a format that is only an annotation.
SharedDfa format_dfa(std::string_view name);

}  // namespace lockstep::grammar
