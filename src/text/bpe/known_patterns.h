#pragma once

#include <string_view>
#include <vector>

#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// The split that the ByteLevel pre-tokenizer has built in.
inline constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// A GGUF file only names its pre-tokenizer. This sets up the steps that the name stands for, or throws.
void apply_named_pre_tokenizer(std::string_view name, TokenizerSpec& spec);

// One name for each way of splitting.
std::vector<std::string_view> distinct_pre_tokenizer_names();

}  // namespace lockstep
