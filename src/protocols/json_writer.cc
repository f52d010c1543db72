#include "protocols/json_writer.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "base/utf8.h"

namespace lockstep {
namespace {

void append_escaped(std::string& out, std::string_view text) {
  for (size_t position = 0; position < text.size();) {
    const char32_t code = next_code_point(text, position);
    if (code == '"' || code == '\\') {
      out.append({'\\', static_cast<char>(code)});
    } else if (code == '\n') {
      out += "\\n";
    } else if (code < ' ' || code == 0x85 || code == 0x2028 || code == 0x2029) {
      // Some clients split an event stream at the last three too.
      out += fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
    } else {
      append_utf8(out, code);
    }
  }
}

}  // namespace

JsonWriter& JsonWriter::open(char opener, char closer) {
  separate();
  out_ += opener;
  closers_ += closer;
  return *this;
}

JsonWriter& JsonWriter::end() {
  out_ += closers_.back();
  closers_.pop_back();
  return *this;
}

std::string JsonWriter::finish() {
  while (!closers_.empty()) end();
  return std::exchange(out_, {});
}

void JsonWriter::separate() {
  if (!out_.empty() && out_.back() != '{' && out_.back() != '[' && out_.back() != ':') out_ += ',';
}

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  out_ += ':';
  return *this;
}

JsonWriter& JsonWriter::raw(std::string_view json) {
  separate();
  out_ += json;
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view text) {
  raw("\"");
  append_escaped(out_, text);
  out_ += '"';
  return *this;
}

JsonWriter& JsonWriter::value(float number) {
  // JSON has no infinity; this is the figure OpenAI gives for an impossible token.
  if (!std::isfinite(number)) return raw("-9999.0");
  const std::string digits = fmt::format("{}", number);
  return raw(digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits);
}

}  // namespace lockstep
