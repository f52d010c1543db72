#include <charconv>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/text_encoding.h"
#include "protocols/api_call.h"

namespace lockstep {
namespace {

constexpr std::string_view kSource = "the request body";
constexpr size_t kEscapeBytes = 6;
constexpr unsigned kHighHalf = 0xD800;
constexpr unsigned kLowHalf = 0xDC00;

// kHighHalf or kLowHalf if the escape of such a surrogate stands at `at`.
unsigned escape_kind(std::string_view text, size_t at) {
  if (at + kEscapeBytes > text.size() || text.substr(at, 2) != "\\u") return 0;
  unsigned unit = 0;
  std::from_chars(text.data() + at + 2, text.data() + at + kEscapeBytes, unit, 16);
  return unit & 0xFC00U;
}

// JavaScript writes half a pair where it cuts a string inside an emoji. That stays in the client's history, so a
// refusal would end that conversation for good.
void replace_lone_surrogates(std::string& text) {
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const unsigned kind = escape_kind(text, at);
    if (kind == kHighHalf && escape_kind(text, at + kEscapeBytes) == kLowHalf) {
      at += kEscapeBytes;
    } else if (kind == kHighHalf || kind == kLowHalf) {
      std::string_view("\\ufffd").copy(&text[at], kEscapeBytes);
    }
  }
}

}  // namespace

Json parse_request_json(std::string text, std::string_view source) {
  replace_lone_surrogates(text);
  return parse_json(text, source);
}

Json parse_request_body(std::string bytes) {
  try {
    return parse_request_json(decode_text(std::move(bytes), kSource), kSource);
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

}  // namespace lockstep
