#pragma once

#include <filesystem>

#include "base/integers.h"
#include "formats/gguf_metadata.h"

namespace lockstep {

// A written twin has a token for each byte, ChatML's control tokens, and then filler that no text encodes to.
inline constexpr TokenId kTwinEndOfText = 256;
inline constexpr TokenId kTwinEndOfTurn = 258;

void add_twin_vocabulary(int size, GgufMetadata& metadata);
// tokenizer.json and tokenizer_config.json
void write_twin_tokenizer(int size, const std::filesystem::path& folder);

}  // namespace lockstep
