#pragma once

#include <string>
#include <string_view>

namespace lockstep {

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
