#include "text/utf8.h"

#include <utility>

namespace lockstep {

char32_t next_code_point(std::string_view text, size_t& position) {
  if (static_cast<unsigned char>(text[position]) < 0x80) return static_cast<char32_t>(text[position++]);
  const Utf8Character character = decode_utf8(text.substr(position));
  position += character.size;
  return character.code_point;
}

char32_t previous_code_point(std::string_view text, size_t& position) {
  do {
    --position;
  } while (position > 0 && is_continuation_byte(text[position]));
  return decode_utf8(text.substr(position)).code_point;
}

std::string Utf8Stream::push(std::string_view bytes) {
  pending_ += bytes;
  const size_t finished = pending_.size() - incomplete_utf8_suffix(pending_);
  std::string text = repair_utf8(std::string_view(pending_).substr(0, finished));
  pending_.erase(0, finished);
  return text;
}

std::string Utf8Stream::finish() { return repair_utf8(std::exchange(pending_, {})); }

}  // namespace lockstep
