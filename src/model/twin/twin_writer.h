#pragma once

#include <string>

#include "model/model.h"

namespace lockstep {

// Writes the twin that open_twin gives, with a tokenizer and a chat template: as GGUF if `output` ends in .gguf, and
// otherwise as a Hugging Face folder. With `dequantize` the same values are stored as F32, for other programs to read.
void write_twin(const std::string& config_path, const TwinOptions& options, const std::string& output, bool dequantize);

}  // namespace lockstep
