#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// GPT-2's alphabet spells every byte as one printable character.
std::string spell_bytes(std::string_view bytes);
// Appends the bytes that `piece` spells, or the piece itself if it is not in that alphabet.
void append_spelt_bytes(std::string& bytes, std::string_view piece);

}  // namespace lockstep
