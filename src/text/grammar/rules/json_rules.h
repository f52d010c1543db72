#pragma once

#include "base/json.h"
#include "text/grammar/rules/json_syntax.h"
#include "text/grammar/schema/reader.h"

namespace lockstep::grammar {

// Both throw UsageError for a schema that is unusable or has no such value.
// `closes_lists` takes each list of properties as complete, unless its schema says otherwise.
const Rule* compile_json(const Json& schema, bool closes_lists, Rules& rules, Budget& budget);
// A call's arguments are an object. As in a function's signature, the list of them is closed.
const Rule* compile_arguments(const Json& schema, Unusable unusable, const CallSyntax& syntax, Rules& rules,
                              Budget& budget);

}  // namespace lockstep::grammar
