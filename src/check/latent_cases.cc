#include "check/gate.h"

namespace lockstep::check {

void add_latent_cases(Cases&, bool) {}

}  // namespace lockstep::check
