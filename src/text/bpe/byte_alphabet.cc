#include "text/bpe/byte_alphabet.h"

#include <array>
#include <cstdint>

#include "base/utf8.h"

namespace lockstep {
namespace {

struct Alphabet {
  std::array<char32_t, 256> letters{};
  std::array<int16_t, 256 + 68> bytes{};  // By letter; -1 for the 68 bytes that do not stand for themselves.
};

constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet;
  alphabet.bytes.fill(-1);
  char32_t next_spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    alphabet.letters[byte] = printable ? byte : next_spare++;
    alphabet.bytes[alphabet.letters[byte]] = static_cast<int16_t>(byte);
  }
  return alphabet;
}();

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string piece;
  for (const char byte : bytes) append_utf8(piece, kAlphabet.letters[static_cast<unsigned char>(byte)]);
  return piece;
}

void append_spelt_bytes(std::string& bytes, std::string_view piece) {
  const size_t start = bytes.size();
  for (size_t position = 0; position < piece.size();) {
    const char32_t letter = next_code_point(piece, position);
    if (letter >= kAlphabet.bytes.size() || kAlphabet.bytes[letter] < 0) {
      bytes.resize(start);
      bytes += piece;
      return;
    }
    bytes += static_cast<char>(kAlphabet.bytes[letter]);
  }
}

}  // namespace lockstep
