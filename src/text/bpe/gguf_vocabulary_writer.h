#pragma once

#include <filesystem>
#include <span>

#include "base/integers.h"
#include "formats/gguf_metadata.h"

namespace lockstep {

// Adds the tokenizer and chat templates of a folder or GGUF file under GGUF's keys, padded to `size` tokens. GGUF can
// only name a way of splitting words, so a tokenizer that splits like none of the named ones is an Error.
void add_gguf_vocabulary(const std::filesystem::path& model, int size, std::span<const TokenId> stop_tokens,
                         GgufMetadata& metadata);

}  // namespace lockstep
