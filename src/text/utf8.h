#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/utf8.h"

namespace lockstep {

inline bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// Reads the character at `position` and moves past it. An ill-formed sequence reads as U+FFFD.
char32_t next_code_point(std::string_view text, size_t& position);
// Reads the character that ends at `position` in valid text and moves to its start.
char32_t previous_code_point(std::string_view text, size_t& position);

// repair_utf8 for bytes that arrive in pieces.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes);
  // U+FFFD if the bytes ended inside a character.
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace lockstep
