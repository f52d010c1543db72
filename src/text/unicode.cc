#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/utf8.h"

namespace lockstep {
namespace {

utf8proc_int32_t code(char32_t c) { return static_cast<utf8proc_int32_t>(c); }

bool in_categories(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(code(c));
  return category >= first && category <= last;
}

int combining_class(utf8proc_int32_t c) { return utf8proc_get_property(c)->combining_class; }

// utf8proc's own pass orders marks with a bubble sort, which is quadratic in a run of them.
void order_marks(std::vector<utf8proc_int32_t>& codes) {
  const auto is_mark = [](utf8proc_int32_t c) { return combining_class(c) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
  }
}

void append_normalized(std::string& out, std::string_view text, NormalForm form) {
  const bool compose = form == NormalForm::kNfc || form == NormalForm::kNfkc;
  const bool compatible = form == NormalForm::kNfkc || form == NormalForm::kNfkd;
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) | (compatible ? UTF8PROC_COMPAT : 0));
  std::vector<utf8proc_int32_t> codes;
  std::array<utf8proc_int32_t, 32> parts{};  // The longest decomposition has 18.
  for (size_t position = 0; position < text.size();) {
    const auto count =
        utf8proc_decompose_char(code(next_code_point(text, position)), parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  order_marks(codes);
  codes.resize(utf8proc_normalize_utf32(codes.data(), static_cast<utf8proc_ssize_t>(codes.size()), options));
  for (const utf8proc_int32_t c : codes) append_utf8(out, static_cast<char32_t>(c));
}

}  // namespace

std::string normalize_unicode(std::string_view text, NormalForm form) {
  const auto is_ascii = [](char c) { return static_cast<unsigned char>(c) < 0x80; };
  std::string out;
  out.reserve(text.size());
  // Nothing combines with a following ASCII character, so only the runs between those need work.
  for (const auto* end = text.begin(); end != text.end();) {
    const auto* begin = std::find_if_not(end, text.end(), is_ascii);
    if (begin != end && begin != text.end()) --begin;
    out.append(end, begin);
    if (begin == text.end()) break;
    end = std::find_if(begin + 1, text.end(), is_ascii);
    append_normalized(out, {begin, end}, form);
  }
  return out;
}

bool is_whitespace(char32_t c) {
  return (c >= '\t' && c <= '\r') || c == 0x85 || in_categories(c, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t c) { return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool is_digit(char32_t c) { return utf8proc_category(code(c)) == UTF8PROC_CATEGORY_ND; }

bool is_word_character(char32_t c) {
  return in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         utf8proc_category(code(c)) == UTF8PROC_CATEGORY_PC;
}

bool is_printable(char32_t c) { return c == ' ' || in_categories(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO); }
bool is_lower(char32_t c) { return utf8proc_category(code(c)) == UTF8PROC_CATEGORY_LL; }
bool is_upper(char32_t c) { return utf8proc_category(code(c)) == UTF8PROC_CATEGORY_LU; }

void append_lower(std::string& text, char32_t c) {
  append_utf8(text, static_cast<char32_t>(utf8proc_tolower(code(c))));
  if (c == U'İ') append_utf8(text, U'\u0307');
}

void append_upper(std::string& text, char32_t c) {
  if (c == U'ß') {
    text += "SS";
  } else {
    append_utf8(text, static_cast<char32_t>(utf8proc_toupper(code(c))));
  }
}

}  // namespace lockstep
