#include "check/gate.h"

namespace lockstep::check {

void add_stream_cases(Cases&, bool) {}

}  // namespace lockstep::check
