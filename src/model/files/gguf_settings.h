#pragma once

#include <string>

#include "formats/gguf_metadata.h"
#include "model/model.h"

namespace lockstep {

// A model without its name and weights, from its header alone. Each key outside `tokenizer.*` is obeyed, known to be
// harmless, or refused by name.
Model describe_gguf(const GgufMetadata& metadata, int vocabulary, const std::string& path);

// The other way: what llama.cpp needs to know about the model, apart from its vocabulary, generation defaults and file
// type.
GgufMetadata gguf_settings(const Model& model);

}  // namespace lockstep
