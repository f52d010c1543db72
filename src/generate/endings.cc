#include "generate/endings.h"

#include "base/cancelled.h"

namespace lockstep {

void set_endings(const ServedModel& /*model*/, const GenerationRequest& request, PreparedRequest& prepared,
                 const std::stop_token& stop) {
  throw_if_stopped(stop);
  prepared.stop_strings = request.stop_strings;
}

}  // namespace lockstep
