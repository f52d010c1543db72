#pragma once

#include <filesystem>
#include <string>

#include "base/integers.h"
#include "formats/gguf_metadata.h"
#include "model/model.h"

namespace lockstep {

// Writes the twin that open_twin gives, with a tokenizer and a chat template: as GGUF if `output` ends in .gguf, and
// otherwise as a Hugging Face folder. With `dequantize` the same values are stored as F32, for other programs to read.
void write_twin(const std::string& config_path, const TwinOptions& options, const std::string& output, bool dequantize);

// A written twin has a token for each byte, ChatML's control tokens, and then filler that no text encodes to.
inline constexpr TokenId kTwinEndOfText = 256;
inline constexpr TokenId kTwinEndOfTurn = 258;

void add_twin_vocabulary(int size, GgufMetadata& metadata);
// tokenizer.json and tokenizer_config.json
void write_twin_tokenizer(int size, const std::filesystem::path& folder);

}  // namespace lockstep
