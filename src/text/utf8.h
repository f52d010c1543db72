#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lockstep {

bool is_valid_utf8(std::string_view bytes);
// Replaces each ill-formed sequence with U+FFFD, as Python's errors="replace" does.
std::string repair_utf8(std::string_view bytes);
void append_utf8(std::string& text, char32_t code_point);
// Reads the character at `position` and moves past it. An ill-formed sequence reads as U+FFFD.
char32_t next_code_point(std::string_view text, size_t& position);
size_t count_code_points(std::string_view text);

inline bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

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
