#include "text/jinja/strings.h"

#include <algorithm>

#include "base/utf8.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::vector<Value> split_at_spaces(const MarkedText& text, int64_t limit) {
  spend(text.size() / 2);
  std::vector<Value> words;
  for (size_t end = 0;;) {
    const size_t begin = skip_forward(text.str(), end, is_python_space);
    if (begin == text.size()) return words;
    end = limit-- == 0 ? text.size() : skip_forward(text.str(), begin, [](char32_t c) { return !is_python_space(c); });
    words.emplace_back(text.slice(begin, end));
  }
}

bool is_line_break(char32_t c) {
  return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029;
}

}  // namespace

void TextBuilder::append(std::string_view text, bool from_user) {
  charge_.add(text.size() + (from_user ? sizeof(MarkedText::Range) : 0));
  text_.append(text, from_user);
}

void TextBuilder::append(const MarkedText& text, size_t begin, size_t end) {
  charge_.add(end - begin);
  const size_t ranges = text_.user_ranges().size();
  text_.append(text, begin, end);
  charge_.add((text_.user_ranges().size() - ranges) * sizeof(MarkedText::Range));
}

bool is_python_space(char32_t c) { return (c >= 0x1C && c <= 0x1F) || is_whitespace(c); }

size_t find(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return kNowhere;
  const auto* found =
      static_cast<const char*>(memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t position = found == nullptr ? kNowhere : static_cast<size_t>(found - text.data());
  spend(1 + (std::min(position, text.size()) - from + part.size()) / 32);
  return position;
}

size_t find_last(std::string_view text, std::string_view part) {
  spend((text.size() + part.size()) / 16);
  const size_t from_end = find(std::string(text.rbegin(), text.rend()), std::string(part.rbegin(), part.rend()));
  return from_end == kNowhere ? kNowhere : text.size() - from_end - part.size();
}

size_t skip_characters(std::string_view text, size_t position, size_t count) {
  spend(std::min(count, text.size()) / 8);
  for (; count > 0 && position < text.size(); --count) next_code_point(text, position);
  return position;
}

std::vector<Value> characters(const MarkedText& text) {
  std::vector<Value> items;
  for (size_t end = 0; end < text.size();) {
    const size_t begin = end;
    next_code_point(text.str(), end);
    items.emplace_back(text.slice(begin, end));
  }
  return items;
}

Value strip(const Value& value, const Value& set, Ends ends) {
  const std::string_view text = value.as_string();
  const auto is_stripped = [&](char32_t c) {
    spend(1);
    if (set.is_nothing()) return is_python_space(c);
    std::string letter;
    append_utf8(letter, c);
    return find(set.as_string(), letter) != kNowhere;
  };
  const size_t begin = ends == Ends::kRight ? 0 : skip_forward(text, 0, is_stripped);
  const size_t end = ends == Ends::kLeft ? text.size() : skip_back(text, text.size(), is_stripped, begin);
  return end - begin == text.size() ? value : value.as_text().slice(begin, end);
}

std::vector<Value> split(const MarkedText& text, const Value& separator, int64_t limit) {
  limit = std::max<int64_t>(limit, -1);
  if (separator.is_nothing()) return split_at_spaces(text, limit);
  const std::string_view mark = separator.as_string();
  if (mark.empty()) fail<UsageError>("cannot split at an empty separator");
  std::vector<Value> parts;
  size_t begin = 0;
  for (size_t end = 0; limit-- != 0 && (end = find(text.str(), mark, begin)) != kNowhere; begin = end + mark.size()) {
    parts.emplace_back(text.slice(begin, end));
  }
  parts.emplace_back(text.slice(begin, text.size()));
  return parts;
}

std::vector<Value> split_lines(const MarkedText& text, bool keep_ends) {
  spend(text.size() / 4);
  std::vector<Value> lines;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = skip_forward(text.str(), begin, [](char32_t c) { return !is_line_break(c); });
    const size_t next = skip_characters(text.str(), end, text.str().compare(end, 2, "\r\n") == 0 ? 2 : 1);
    lines.emplace_back(text.slice(begin, keep_ends ? next : end));
    begin = next;
  }
  return lines;
}

Value join(const std::vector<Value>& items, const MarkedText& separator) {
  TextBuilder text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text.append(separator);
    print(items[i], text);
  }
  return text.take();
}

Value replace(const MarkedText& text, const Value& from, const MarkedText& to, int64_t limit) {
  if (!from.as_string().empty()) return join(split(text, from, limit), to);
  TextBuilder result;
  size_t position = 0;
  for (limit = std::max<int64_t>(limit, -1); limit-- != 0;) {
    result.append(to);
    if (position == text.size()) break;
    const size_t next = skip_characters(text.str(), position, 1);
    result.append(text, std::exchange(position, next), next);
  }
  result.append(text, position, text.size());
  return result.take();
}

Value change_case(const MarkedText& text, Case to) {
  spend(text.size());
  bool starts_word = true;
  return text.transform([&](std::string_view part) {
    std::string changed;
    for (size_t position = 0; position < part.size();) {
      const char32_t c = next_code_point(part, position);
      (to == Case::kUpper || (to != Case::kLower && starts_word) ? append_upper : append_lower)(changed, c);
      const bool separates = is_python_space(c) || std::u32string_view(U"-({[<").find(c) != kNowhere;
      starts_word = to == Case::kTitleOfWords ? separates : to == Case::kTitleOfLetters && !is_lower(c) && !is_upper(c);
    }
    return changed;
  });
}

Value pad(const Value& text, int64_t width, const Value& fill, Ends ends) {
  const auto size = static_cast<int64_t>(length(text));
  if (width <= size) return text;
  const int64_t missing = width - size;
  const int64_t centered = missing / 2 + (missing & width & 1);
  const int64_t left = ends == Ends::kBoth ? centered : missing * static_cast<int>(ends == Ends::kLeft);
  return join({apply(Operator::kMultiply, fill, left), text, apply(Operator::kMultiply, fill, missing - left)}, {});
}

}  // namespace lockstep::jinja
