#pragma once

#include "check/harness/tester.h"

namespace lockstep::check {

// Cases that read the indexer's choice out of the output, and judge it pool by pool.
void add_choice_cases(Cases& cases, bool is_full);

}  // namespace lockstep::check
