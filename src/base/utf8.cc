#include "base/utf8.h"

#include <algorithm>

namespace lockstep {

using Status = Utf8Character::Status;

Utf8Character decode_utf8(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1, Status::kValid};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacementCharacter, 1, Status::kInvalid};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values above U+10FFFF.
  int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code_point = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {kReplacementCharacter, i, Status::kCutShort};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < lowest || byte > highest) return {kReplacementCharacter, i, Status::kInvalid};
    code_point = code_point << 6 | (byte & 0x3F);
    lowest = 0x80;
    highest = 0xBF;
  }
  return {code_point, size, Status::kValid};
}

void append_utf8(std::string& text, char32_t code_point) {
  if (!is_unicode_scalar(code_point)) code_point = kReplacementCharacter;
  if (code_point < 0x80) {
    text += static_cast<char>(code_point);
    return;
  }
  const int followers = code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xFF80 >> followers | code_point >> (6 * followers));
  for (int i = followers - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code_point >> (6 * i) & 0x3F));
}

size_t valid_utf8_prefix(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Character character = decode_utf8(text.substr(size));
    if (character.status != Status::kValid) break;
    size += character.size;
  }
  return size;
}

size_t incomplete_utf8_suffix(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(text.size(), 3); ++size) {
    if (decode_utf8(text.substr(text.size() - size)).status == Status::kCutShort) return size;
  }
  return 0;
}

std::string repair_utf8(std::string_view text) {
  std::string repaired;
  while (!text.empty()) {
    const Utf8Character character = decode_utf8(text);
    append_utf8(repaired, character.code_point);
    text.remove_prefix(character.size);
  }
  return repaired;
}

size_t count_code_points(std::string_view text) {
  size_t count = 0;
  for (; !text.empty(); ++count) text.remove_prefix(decode_utf8(text).size);
  return count;
}

}  // namespace lockstep
