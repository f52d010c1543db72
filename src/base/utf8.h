#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

// UTF-8 text and Unicode's tables, over utf8proc.
namespace lockstep {

inline bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// Reads the character at `position` and moves past it. An ill-formed sequence reads as U+FFFD.
char32_t next_code_point(std::string_view text, size_t& position);
// Reads the character that ends at `position` in valid text and moves to its start.
char32_t previous_code_point(std::string_view text, size_t& position);
size_t count_code_points(std::string_view text);
// A surrogate, or a value beyond Unicode, is written as U+FFFD.
void append_utf8(std::string& text, char32_t c);

// These two move `position` over the characters that meet `condition`, and return where it stops.
template <class Condition>
size_t skip_forward(std::string_view text, size_t position, const Condition& condition) {
  for (size_t probe = position; probe < text.size() && condition(next_code_point(text, probe));) position = probe;
  return position;
}

template <class Condition>
size_t skip_back(std::string_view text, size_t position, const Condition& condition, size_t limit = 0) {
  for (size_t probe = position; probe > limit && condition(previous_code_point(text, probe));) position = probe;
  return std::max(position, limit);
}

// The length in bytes of the longest prefix that is valid.
size_t valid_utf8_prefix(std::string_view text);
inline bool is_valid_utf8(std::string_view text) { return valid_utf8_prefix(text) == text.size(); }

// Replaces what is not UTF-8 with U+FFFD, as Python's errors="replace" does.
std::string repair_utf8(std::string_view text);

// repair_utf8 for bytes that arrive in pieces. It holds a character back until its last byte has come.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes);
  // U+FFFD if the bytes ended inside a character.
  std::string finish();

 private:
  std::string pending_;
};

enum class NormalForm { kNfc, kNfd, kNfkc, kNfkd };

// `text` must be valid UTF-8.
std::string normalize_unicode(std::string_view text, NormalForm form);

bool is_whitespace(char32_t c);
bool is_letter(char32_t c);
bool is_digit(char32_t c);
bool is_word_character(char32_t c);
bool is_printable(char32_t c);
bool is_lower(char32_t c);
bool is_upper(char32_t c);
void append_lower(std::string& text, char32_t c);
void append_upper(std::string& text, char32_t c);

}  // namespace lockstep
