#pragma once

#include "hub/hub.h"

namespace lockstep {

// Refuses a model from its configs and tokenizer, or from its GGUF headers, as opening it would.
DownloadChecks loader_checks();

}  // namespace lockstep
