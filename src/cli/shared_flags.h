#pragma once

#include <string>

#include "cli/flags.h"

namespace lockstep {

struct BackendOptions;
struct ModelOptions;

// MODEL alone, for a command that loads no weights.
Flag& add_model_argument(Flags& flags, std::string& model);

// --device, --threads and --instruction-set.
void add_backend_flags(Flags& flags, BackendOptions& options);

// MODEL, the back end's flags, --context, --max-sequences, --kv-cache, --activations, --memory-limit, and --format and
// --layers for a config. Call it before declaring other positional arguments. Returns MODEL.
Flag& add_model_flags(Flags& flags, ModelOptions& options);

void add_json_flag(Flags& flags, bool& json);

}  // namespace lockstep
