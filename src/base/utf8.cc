#include "base/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace lockstep {
namespace {

constexpr char32_t kReplacementCharacter = 0xFFFD;
constexpr size_t kLongestCharacter = 4;

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

// The size of the first character, or 0 if it is ill-formed or cut short.
size_t decode(std::string_view text, utf8proc_int32_t& c) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  return std::max<utf8proc_ssize_t>(utf8proc_iterate(bytes, std::ssize(text), &c), 0);
}

// Whether more bytes could make one character of `start`. Every range of continuation bytes reaches 0x80 or 0xBF.
bool is_cut_short(std::string_view start) {
  utf8proc_int32_t c = 0;
  return std::ranges::any_of(std::array{'\x80', '\xBF'}, [&](char filler) {
    return decode(std::string(start).append(kLongestCharacter, filler), c) > start.size();
  });
}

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

char32_t next_code_point(std::string_view text, size_t& position) {
  if (is_ascii(text[position])) return static_cast<char32_t>(text[position++]);
  const std::string_view rest = text.substr(position);
  utf8proc_int32_t c = 0;
  size_t size = decode(rest, c);
  if (size == 0) {
    // Unicode's "maximal subpart": one U+FFFD stands for all the bytes that might have begun a character.
    c = kReplacementCharacter;
    for (size = 1; size < rest.size() && is_continuation_byte(rest[size]) && is_cut_short(rest.substr(0, size + 1));) {
      ++size;
    }
  }
  position += size;
  return static_cast<char32_t>(c);
}

char32_t previous_code_point(std::string_view text, size_t& position) {
  do {
    --position;
  } while (position > 0 && is_continuation_byte(text[position]));
  size_t start = position;
  return next_code_point(text, start);
}

size_t count_code_points(std::string_view text) {
  size_t count = 0;
  for (size_t position = 0; position < text.size(); ++count) next_code_point(text, position);
  return count;
}

void append_utf8(std::string& text, char32_t c) {
  if (c < 0x80) return text.push_back(static_cast<char>(c));
  std::array<utf8proc_uint8_t, kLongestCharacter> bytes{};
  const auto size =
      utf8proc_encode_char(code(utf8proc_codepoint_valid(code(c)) ? c : kReplacementCharacter), bytes.data());
  for (int i = 0; i < size; ++i) text.push_back(static_cast<char>(bytes[i]));
}

size_t valid_utf8_prefix(std::string_view text) {
  utf8proc_int32_t c = 0;
  size_t valid = 0;
  for (size_t size = 1; size > 0 && valid < text.size(); valid += size) {
    size = is_ascii(text[valid]) ? 1 : decode(text.substr(valid), c);
  }
  return valid;
}

std::string repair_utf8(std::string_view text) {
  size_t position = valid_utf8_prefix(text);
  std::string repaired(text.substr(0, position));
  while (position < text.size()) append_utf8(repaired, next_code_point(text, position));
  return repaired;
}

std::string Utf8Stream::push(std::string_view bytes) {
  const std::string text = std::exchange(pending_, {}).append(bytes);
  for (size_t held = 1; held < kLongestCharacter && held <= text.size(); ++held) {
    const std::string_view end = std::string_view(text).substr(text.size() - held);
    if (!is_ascii(end[0]) && !is_continuation_byte(end[0]) && is_cut_short(end)) pending_ = end;
  }
  return repair_utf8(std::string_view(text).substr(0, text.size() - pending_.size()));
}

std::string Utf8Stream::finish() { return repair_utf8(std::exchange(pending_, {})); }

std::string normalize_unicode(std::string_view text, NormalForm form) {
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
