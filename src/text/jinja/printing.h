#pragma once

#include <optional>
#include <string>

#include "text/jinja/strings.h"
#include "text/jinja/value.h"

namespace lockstep::jinja {

// Python's str(), except that an undefined value is empty.
void print(const Value& value, TextBuilder& out);
Value to_text(const Value& value);

// The options of Python's json.dumps.
struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};
Value to_json(const Value& value, const JsonStyle& style = {});

// `pattern % values` and `pattern.format(...)`.
Value format_percent(const MarkedText& pattern, const Value& values);
Value format_braces(const MarkedText& pattern, const Arguments& arguments);

}  // namespace lockstep::jinja
