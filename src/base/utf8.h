#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

inline constexpr char32_t kReplacementCharacter = 0xFFFD;

constexpr bool is_unicode_scalar(char32_t value) { return value < 0xD800 || (value > 0xDFFF && value <= 0x10FFFF); }

struct Utf8Character {
  enum class Status : uint8_t { kValid, kInvalid, kCutShort };
  char32_t code_point;  // U+FFFD unless valid
  size_t size;          // in bytes, at least 1; if not valid, the bytes that one U+FFFD stands for
  Status status;
};

// The first character of `text`, which is not empty.
Utf8Character decode_utf8(std::string_view text);

void append_utf8(std::string& text, char32_t code_point);

// The length in bytes of the longest prefix that is valid.
size_t valid_utf8_prefix(std::string_view text);

inline bool is_valid_utf8(std::string_view text) { return valid_utf8_prefix(text) == text.size(); }

// How many bytes at the end start a character that more bytes could finish. A stream holds them back.
size_t incomplete_utf8_suffix(std::string_view text);

// Replaces what is not UTF-8 with U+FFFD, as Python's errors="replace" does.
std::string repair_utf8(std::string_view text);

size_t count_code_points(std::string_view text);

}  // namespace lockstep
