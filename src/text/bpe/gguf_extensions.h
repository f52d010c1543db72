#pragma once

#include <string_view>

#include "formats/gguf_metadata.h"
#include "text/bpe/tokenizer_spec.h"

// What a folder's tokenizer can say and GGUF has no key for. It is stored under tokenizer.lockstep, which other
// programs pass over, so that a converted file means the same as its folder.
namespace lockstep {

void write_gguf_extensions(const TokenizerSpec& spec, GgufMetadata& metadata);
// For a copy of another GGUF file's tokenizer.
void carry_gguf_extensions(const GgufMetadata& source, GgufMetadata& metadata);

bool is_gguf_extension(std::string_view key);
// `spec` holds what the standard keys say.
void read_gguf_extensions(const GgufMetadata& metadata, TokenizerSpec& spec);

}  // namespace lockstep
