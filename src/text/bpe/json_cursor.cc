#include "text/bpe/json_cursor.h"

#include <charconv>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/json.h"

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

std::string_view JsonCursor::read_string() {
  expect('"');
  const size_t begin = position_;
  bool has_escape = false;
  for (; position_ < text_.size() && text_[position_] != '"'; ++position_) {
    if (text_[position_] != '\\') continue;
    has_escape = true;
    ++position_;
  }
  expect('"');
  const std::string_view quoted = text_.substr(begin - 1, position_ - begin + 1);
  if (!has_escape) return quoted.substr(1, quoted.size() - 2);
  Json value = Json::parse(quoted, nullptr, false);
  if (!value.is_string()) malformed();
  return unescaped_ = std::move(value.get_ref<std::string&>());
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
