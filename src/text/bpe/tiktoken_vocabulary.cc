#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "text/bpe/byte_alphabet.h"
#include "text/bpe/known_patterns.h"
#include "text/bpe/readers.h"

namespace lockstep {
namespace {

std::optional<std::string> decode_base64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  unsigned bit_count = 0;
  for (const char c : text.substr(0, text.find('='))) {
    const size_t digit = kDigits.find(c);
    if (digit == std::string_view::npos) return std::nullopt;
    bits = bits << 6U | static_cast<uint32_t>(digit);
    bit_count += 6;
    if (bit_count < 8) continue;
    bit_count -= 8;
    bytes += static_cast<char>(bits >> bit_count);
  }
  return bytes;
}

}  // namespace

TokenizerSpec read_tiktoken_vocabulary(std::string_view text) {
  TokenizerSpec spec;
  spec.byte_level = true;
  apply_named_pre_tokenizer("kimi-k2", spec);
  size_t line_number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++line_number;
    line = trim(line);
    if (line.empty()) continue;
    const size_t space = line.find(' ');
    const auto bytes = decode_base64(line.substr(0, space));
    int64_t rank = -1;
    if (space != std::string_view::npos) std::from_chars(line.begin() + space + 1, line.end(), rank);
    if (!bytes || rank < 0 || rank >= kMaxVocabulary) fail("line {} is not a Base64 token and its rank", line_number);
    spec.pieces.set(static_cast<size_t>(rank), spell_bytes(*bytes));
  }
  for (size_t rank = 0; rank < spec.pieces.size(); ++rank) spec.scores.push_back(-static_cast<float>(rank));
  return spec;
}

}  // namespace lockstep
