// Pausing, sleeping and emptying the prefix cache, as vLLM spells them.
#include "protocols/admin/routes.h"
#include "protocols/json_writer.h"

namespace lockstep {

ApiAnswer reset_prefix_cache(const ApiCall& call) {
  call.model.engine.change_weights([] {});
  return JsonWriter().object().field("success", true).finish();
}

}  // namespace lockstep
