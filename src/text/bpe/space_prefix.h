#pragma once

#include <cstdint>

#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// Where a SentencePiece vocabulary puts a space before text. Added tokens cut a text into parts.
enum class SpacePrefix : uint8_t {
  kNone,
  kEveryPart,     // As SentencePiece and llama.cpp do.
  kWhereMissing,  // Before each part that does not begin with one: Metaspace's "always".
  kFirstPart,     // The same for the text's start alone: Metaspace's "first".
};

SpacePrefix find_space_prefix(const TokenizerSpec& spec);
// Replaces the normalizers and pre-tokenizers with those of plain SentencePiece.
void set_space_prefix(SpacePrefix prefix, TokenizerSpec& spec);

}  // namespace lockstep
