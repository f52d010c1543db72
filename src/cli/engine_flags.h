#pragma once

#include "cli/flags.h"
#include "engine/engine_options.h"
#include "model/sampling_options.h"

namespace lockstep {

struct LoadOptions;
struct SessionOptions;

// --speculation, --draft-length, --step-rows, --host-cache, --no-prefix-cache and --no-graphs.
void add_engine_flags(Flags& flags, EngineOptions& engine, LoadOptions& load);

// The model's flags, the engine's, and --chat-template. Call it before declaring other positional arguments.
void add_session_flags(Flags& flags, SessionOptions& options);

void add_sampling_flags(Flags& flags, SamplingOverrides& sampling);

}  // namespace lockstep
