// The publisher's generation settings. Each is obeyed, known to be harmless, or refused by name.
#pragma once

#include <string_view>

#include "base/field.h"
#include "formats/gguf_metadata.h"
#include "model/model.h"

namespace lockstep {

// Holds, as the JSON of a generation config, the settings that GGUF has no key for.
inline constexpr std::string_view kGgufGenerationKey = "lockstep.generation_config";

// These three add to `model.generation`, and need `model.description`.
// A config.json may hold generation settings too. Its other keys are left alone.
void read_generation_settings_of_config(const Field& config, Model& model);
void read_generation_config(const Field& settings, Model& model);
void read_gguf_generation_settings(const GgufMetadata& metadata, Model& model);

// `metadata` has its vocabulary already.
void write_gguf_generation_settings(const GenerationDefaults& defaults, GgufMetadata& metadata);

}  // namespace lockstep
