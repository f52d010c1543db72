#pragma once

#include <cstdint>

namespace lockstep {

// The values of tokenizer.ggml.token_type.
enum GgufTokenType : int64_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

}  // namespace lockstep
