#include "base/text_encoding.h"

#include <iconv.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "base/integers.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

size_t line_after(std::string_view text) { return std::count(text.begin(), text.end(), '\n') + 1; }

// iconv takes the byte order from the mark, and drops the mark.
std::string to_utf8(std::string& bytes, const char* encoding, std::string_view source) {
  std::string text(bytes.size() * 3 / 2, '\0');
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) fail("{}: this system's iconv cannot read {}", source, encoding);
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  if (unread > 0) fail("{}: line {} is not valid {}", source, line_after(text), encoding);
  return text;
}

}  // namespace

std::string decode_text(std::string bytes, std::string_view source) {
  // UTF-32 comes first, since its little-endian mark starts with UTF-16's.
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv))
    return to_utf8(bytes, "UTF-32", source);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return to_utf8(bytes, "UTF-16", source);
  // Without its mark, UTF-16 is often valid UTF-8 and would be misread in silence. A stray NUL still passes.
  const std::string_view start = std::string_view(bytes).substr(0, 1024);
  if (std::ranges::count(start, '\0') > 1 + std::ssize(start) / 32) {
    fail("{} is full of NUL bytes, like UTF-16 without a byte-order mark; save it as UTF-8, or with the mark", source);
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  if (const size_t valid = valid_utf8_prefix(bytes); valid < bytes.size()) {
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

std::string encode_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::optional<std::string> decode_base64(std::string_view text) {
  std::string digits(text.substr(0, text.find_last_not_of("=\r\n") + 1));
  std::erase_if(digits, [](char c) { return c == '\r' || c == '\n'; });
  const size_t size = digits.size() * 3 / 4;
  // OpenSSL takes whole groups of four digits, and reads '=' as zero wherever it stands.
  digits.resize(round_up<size_t>(digits.size(), 4), 'A');
  std::string bytes(digits.size() / 4 * 3, '\0');
  const int decoded =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(digits.data()), static_cast<int>(digits.size()));
  if (decoded != std::ssize(bytes) || digits.find('=') != std::string::npos) return std::nullopt;
  bytes.resize(size);
  return bytes;
}

}  // namespace lockstep
