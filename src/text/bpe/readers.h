#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "base/field.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

class GgufMetadata;

TokenizerSpec read_tokenizer_json(std::string_view text);
// A vocabulary file and what the files beside it say: special tokens, stop tokens and chat templates.
TokenizerSpec read_tokenizer_files(const std::filesystem::path& folder_or_vocabulary);
TokenizerSpec read_gguf_vocabulary(const GgufMetadata& metadata);

// Adds what a tokenizer_config.json says to its vocabulary. `model_type` is config.json's.
void read_tokenizer_config(const Field& config, std::string_view model_type, TokenizerSpec& spec);
// From an object with a chat_template: one text, or several by name.
void read_chat_templates(const Field& config, TokenizerInfo& info);

// The split that the ByteLevel pre-tokenizer has built in.
inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// A GGUF file only names its pre-tokenizer. This sets up the steps that the name stands for, or throws.
void apply_named_pre_tokenizer(std::string_view name, TokenizerSpec& spec);

// One name for each way of splitting.
std::vector<std::string_view> distinct_pre_tokenizer_names();

TokenId json_token_id(const Json& value);
// An entry of tokenizer.json's added_tokens or of tokenizer_config.json's added_tokens_decoder.
AddedToken json_added_token(const Field& entry, TokenId id);

// A setting that is not understood may change the result, so it is never passed over.
[[noreturn]] void refuse_unknown_key(std::string_view key);

}  // namespace lockstep
