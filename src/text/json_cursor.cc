#include "text/json_cursor.h"

#include <charconv>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep {

void JsonCursor::malformed() const {
  if (position_ >= text_.size()) fail("the JSON text ends early; is the file truncated?");
  fail("malformed JSON at byte {}", position_);
}

char JsonCursor::peek() {
  for (; position_ < text_.size(); ++position_) {
    const char c = text_[position_];
    if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
  }
  malformed();
}

void JsonCursor::expect(char c) {
  if (peek() != c) malformed();
  ++position_;
}

bool JsonCursor::open(char opener, char closer) {
  expect(opener);
  if (peek() != closer) return true;
  ++position_;
  return false;
}

bool JsonCursor::advance(char closer) {
  const bool more = peek() == ',';
  expect(more ? ',' : closer);
  return more;
}

char32_t JsonCursor::read_hex() {
  const std::string_view digits = text_.substr(position_, 4);
  uint32_t value = 0;
  if (digits.size() < 4 || std::from_chars(digits.begin(), digits.end(), value, 16).ptr != digits.end()) malformed();
  position_ += 4;
  return value;
}

char32_t JsonCursor::read_escape() {
  if (position_ == text_.size()) malformed();
  const char letter = text_[position_++];
  if (letter != 'u') {
    const size_t index = std::string_view("\"\\/bfnrt").find(letter);
    if (index == std::string_view::npos) malformed();
    return std::u32string_view(U"\"\\/\b\f\n\r\t")[index];
  }
  const char32_t high = read_hex();
  if (high < 0xD800 || high > 0xDBFF || !text_.substr(position_).starts_with("\\u")) return high;
  position_ += 2;
  return 0x10000 + ((high - 0xD800) << 10U) + (read_hex() & 0x3FFU);
}

std::string_view JsonCursor::read_string() {
  expect('"');
  unescaped_.clear();
  for (size_t begin = position_; position_ < text_.size();) {
    const char c = text_[position_++];
    if (c != '"' && c != '\\') continue;
    const std::string_view run = text_.substr(begin, position_ - 1 - begin);
    if (c == '"') return unescaped_.empty() ? run : unescaped_.append(run);
    append_utf8(unescaped_.append(run), read_escape());
    begin = position_;
  }
  malformed();
}

int64_t JsonCursor::read_integer() {
  peek();
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text_.begin() + position_, text_.end(), value);
  if (error != std::errc()) malformed();
  position_ = static_cast<size_t>(end - text_.begin());
  return value;
}

std::string_view JsonCursor::skip_value() {
  peek();
  const size_t begin = position_;
  for (int64_t depth = 0;;) {
    const char c = peek();
    const bool closes = c == '}' || c == ']';
    if (depth == 0 && (closes || c == ',')) return text_.substr(begin, position_ - begin);
    if (c == '"') {
      read_string();
    } else {
      depth += static_cast<int>(c == '{' || c == '[') - static_cast<int>(closes);
      ++position_;
    }
  }
}

}  // namespace lockstep
