#pragma once

#include <filesystem>
#include <string_view>

#include "base/field.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

class GgufMetadata;

TokenizerSpec read_tokenizer_json(std::string_view text);
// A tiktoken.model, whose lines are a token in Base64 and its rank. Kimi's split pattern is assumed.
TokenizerSpec read_tiktoken_vocabulary(std::string_view text);
// A vocabulary file and what the files beside it say: special tokens, stop tokens and chat templates.
TokenizerSpec read_tokenizer_files(const std::filesystem::path& folder_or_vocabulary);
TokenizerSpec read_gguf_vocabulary(const GgufMetadata& metadata);

// Adds what a tokenizer_config.json says to its vocabulary. `model_type` is config.json's.
void read_tokenizer_config(const Field& config, std::string_view model_type, TokenizerSpec& spec);
// From an object with a chat_template: one text, or several by name.
void read_chat_templates(const Field& config, TokenizerInfo& info);

TokenId json_token_id(const Json& value);
// An entry of tokenizer.json's added_tokens or of tokenizer_config.json's added_tokens_decoder.
AddedToken json_added_token(const Field& entry, TokenId id);

// A setting that is not understood may change the result, so it is never passed over.
[[noreturn]] void refuse_unknown_key(std::string_view key);

}  // namespace lockstep
