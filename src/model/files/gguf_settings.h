#pragma once

#include <string>

#include "formats/gguf_metadata.h"
#include "model/config.h"
#include "model/model.h"

namespace lockstep {

// The value of `expert_gating_func` for routing by sigmoid.
inline constexpr int kGgufSigmoid = 2;

// A GGUF file's settings under the keys of a config.json, so that each family describes itself once.
Config config_from_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& source);
GenerationDefaults generation_from_gguf(const GgufMetadata& metadata);

// The other way: what llama.cpp needs to know about the model, apart from its vocabulary and file type.
GgufMetadata gguf_settings(const Model& model);

}  // namespace lockstep
