#pragma once

#include <cstdint>

#include "base/json.h"
#include "text/grammar/budget.h"
#include "text/grammar/schema/formula.h"

namespace lockstep::grammar {

// What to do about a keyword that is malformed or can be neither enforced nor checked, such as a `$ref` to the web.
enum class Unusable : uint8_t { kRefuse, kIgnore };

struct Schema {
  Formulas formulas;
  Term root;
};

// Reads a JSON Schema of draft 4 to 2020-12, or of a mixture of them. Throws UsageError, which names the keyword.
Schema read_schema(const Json& document, Unusable unusable, Budget& budget);

}  // namespace lockstep::grammar
