#pragma once

#include <cstdint>
#include <optional>

#include "cli/flags.h"
#include "engine/engine_options.h"
#include "engine/request.h"

namespace lockstep {

struct LoadOptions;
struct SessionOptions;

// --speculation, --draft-length, --step-rows, --host-cache, --no-prefix-cache and --no-graphs.
void add_engine_flags(Flags& flags, EngineOptions& engine, LoadOptions& load);

// The model's flags, the engine's, and --chat-template. Call it before declaring other positional arguments.
void add_session_flags(Flags& flags, SessionOptions& options);

// Sampling settings that were named on the command line.
struct SamplingFlags {
  void declare(Flags& flags);
  void apply(SamplingSettings& settings) const;

  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
};

}  // namespace lockstep
