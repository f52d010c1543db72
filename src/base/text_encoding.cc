#include "base/text_encoding.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/error.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

struct WideEncoding {
  std::string_view mark;
  size_t unit_bytes;
  bool big_endian;
};

// UTF-32 comes first, since its little-endian mark starts with UTF-16's.
constexpr std::array<WideEncoding, 4> kMarkedEncodings = {{
    {"\xFF\xFE\0\0"sv, 4, false},
    {"\0\0\xFE\xFF"sv, 4, true},
    {"\xFF\xFE"sv, 2, false},
    {"\xFE\xFF"sv, 2, true},
}};

std::optional<WideEncoding> detect_wide_encoding(std::string_view bytes) {
  for (const WideEncoding& encoding : kMarkedEncodings) {
    if (bytes.starts_with(encoding.mark)) return encoding;
  }
  if (bytes.size() < 4 || bytes.size() % 2 != 0) return std::nullopt;
  const size_t units = std::min<size_t>(bytes.size() / 2, 512);
  std::array<size_t, 2> zeros = {};
  for (size_t i = 0; i < 2 * units; ++i) zeros[i % 2] += bytes[i] == '\0' ? 1 : 0;
  const auto [fewer, more] = std::minmax(zeros[0], zeros[1]);
  if (2 * more <= units || 8 * fewer > more) return std::nullopt;
  return WideEncoding{""sv, 2, zeros[0] > zeros[1]};
}

size_t line_after(std::string_view text) { return std::count(text.begin(), text.end(), '\n') + 1; }

std::string to_utf8(std::string_view bytes, const WideEncoding& encoding, std::string_view source) {
  std::string text;
  const auto refuse = [&] {
    fail("{}: line {} is not valid UTF-{}", source, line_after(text), 8 * encoding.unit_bytes);
  };
  const auto next_unit = [&] {
    if (bytes.size() < encoding.unit_bytes) refuse();
    char32_t unit = 0;
    for (size_t i = 0; i < encoding.unit_bytes; ++i) {
      unit = unit << 8 | static_cast<uint8_t>(bytes[encoding.big_endian ? i : encoding.unit_bytes - 1 - i]);
    }
    bytes.remove_prefix(encoding.unit_bytes);
    return unit;
  };
  bytes.remove_prefix(encoding.mark.size());
  while (!bytes.empty()) {
    char32_t code_point = next_unit();
    if (encoding.unit_bytes == 2 && (code_point & 0xFC00) == 0xD800) {
      const char32_t low = next_unit();
      if ((low & 0xFC00) != 0xDC00) refuse();
      code_point = 0x10000 + ((code_point & 0x3FF) << 10 | (low & 0x3FF));
    }
    if (!is_unicode_scalar(code_point)) refuse();
    append_utf8(text, code_point);
  }
  return text;
}

}  // namespace

std::string decode_text(std::string bytes, std::string_view source) {
  if (const auto encoding = detect_wide_encoding(bytes)) return to_utf8(bytes, *encoding, source);
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  const size_t valid = valid_utf8_prefix(bytes);
  if (valid < bytes.size()) {
    fail("{}: line {} is not UTF-8 text (byte 0x{:02X}); save the file as UTF-8", source,
         line_after(std::string_view(bytes).substr(0, valid)), static_cast<uint8_t>(bytes[valid]));
  }
  return bytes;
}

void normalise_line_ends(std::string& text) {
  size_t kept = 0;
  bool after_return = false;
  for (const char byte : text) {
    if (byte != '\n' || !after_return) text[kept++] = byte == '\r' ? '\n' : byte;
    after_return = byte == '\r';
  }
  text.resize(kept);
}

}  // namespace lockstep
