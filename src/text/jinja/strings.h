#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/value.h"

// Python's string operations on marked text. Positions are in bytes.
namespace lockstep::jinja {

// Grows a text within the budget.
class TextBuilder {
 public:
  void append(std::string_view text, bool from_user = false);
  void append(const MarkedText& text) { append(text, 0, text.size()); }
  void append(const MarkedText& text, size_t begin, size_t end);
  MarkedText take() { return std::move(text_); }

 private:
  MarkedText text_;
  Charge charge_;
};

enum class Ends : uint8_t { kLeft, kRight, kBoth };
enum class Case : uint8_t { kLower, kUpper, kCapitalized, kTitleOfLetters, kTitleOfWords };

bool is_python_space(char32_t c);
// Linear, whatever the texts.
size_t find(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last(std::string_view text, std::string_view part);
size_t skip_characters(std::string_view text, size_t position, size_t count);
std::vector<Value> characters(const MarkedText& text);

// `set` is a string of characters, or none or undefined for whitespace.
Value strip(const Value& text, const Value& set, Ends ends);
// `separator` is none or undefined for runs of whitespace. A negative limit is none.
std::vector<Value> split(const MarkedText& text, const Value& separator, int64_t limit);
std::vector<Value> split_lines(const MarkedText& text, bool keep_ends);
Value join(const std::vector<Value>& items, const MarkedText& separator);
Value replace(const MarkedText& text, const Value& from, const MarkedText& to, int64_t limit);
Value change_case(const MarkedText& text, Case to);
// Adds `fill` on the given ends until the text has `width` characters.
Value pad(const Value& text, int64_t width, const Value& fill, Ends ends);

}  // namespace lockstep::jinja
