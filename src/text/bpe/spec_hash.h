#pragma once

#include <cstdint>

#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// Of all that a tokenizer's files say, and of the Unicode tables that its patterns and normalisers use.
uint64_t spec_hash(const TokenizerSpec& spec);

}  // namespace lockstep
