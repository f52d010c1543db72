#pragma once

// The delta rule's bare recurrence, with a state that goes in and comes out: in FP32 on the host, and as a back end
// serves it.

#include "check/harness/tester.h"

namespace lockstep::check {

void add_delta_scan_cases(Cases& cases, bool is_full);

}  // namespace lockstep::check
