#pragma once

#include <filesystem>
#include <span>

#include <string_view>
#include "base/integers.h"
#include "formats/gguf_metadata.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// The values of tokenizer.ggml.token_type.
enum GgufTokenType : int64_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// Adds the tokenizer and chat templates of a folder or GGUF file under GGUF's keys, padded to `size` tokens. GGUF can
// only name a way of splitting words, so a tokenizer that splits like none of the named ones is an Error.
// `has_replies` is false for a model that never generates.
void add_gguf_vocabulary(const std::filesystem::path& model, int size, std::span<const TokenId> stop_tokens,
                         GgufMetadata& metadata, bool has_replies = true);

// What a folder's tokenizer can say and GGUF has no key for is stored under tokenizer.lockstep, which other programs
// pass over, so that a converted file means the same as its folder.
void write_gguf_extensions(const TokenizerSpec& spec, GgufMetadata& metadata);
// For a copy of another GGUF file's tokenizer.
void carry_gguf_extensions(const GgufMetadata& source, GgufMetadata& metadata);
bool is_gguf_extension(std::string_view key);
// `spec` holds what the standard keys say.
void read_gguf_extensions(const GgufMetadata& metadata, TokenizerSpec& spec);

}  // namespace lockstep
