#include "text/bpe/tokenizer_spec.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <array>

#include <cstdint>
#include "base/hasher.h"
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

static void hash_members(Hasher& hasher, const StringTable& table) {
  hasher.add(table.size());
  for (size_t index = 0; index < table.size(); ++index) hasher.add(table[index]);
}

LOCKSTEP_HASH_MEMBERS(AddedToken, text, id, special, normalized, strip_left, strip_right, single_word, marker)
LOCKSTEP_HASH_MEMBERS(NormalizerStep, kind, pattern, text, form)
LOCKSTEP_HASH_MEMBERS(PreTokenizerStep, kind, text, behavior, invert)
LOCKSTEP_HASH_MEMBERS(TokenizerInfo, bos, eos, pad, unknown, named_tokens, bos_starts_chat, end_of_turn, chat_template,
                      tool_chat_template)
LOCKSTEP_HASH_MEMBERS(TokenizerSpec, pieces, merges, scores, byte_level, byte_fallback, whole_words_first, fuse_unknown,
                      unknown_piece, strip_leading_space, added, normalizer, pre_tokenizer, prefix, suffix, info)

uint64_t spec_hash(const TokenizerSpec& spec) {
  std::array<char, 32> pattern_unicode{};
  pcre2_config(PCRE2_CONFIG_UNICODE_VERSION, pattern_unicode.data());
  return Hasher().add(spec, pattern_unicode.data(), utf8proc_unicode_version()).value();
}

SpacePrefix find_space_prefix(const TokenizerSpec& spec) {
  for (const NormalizerStep& step : spec.normalizer) {
    if (step.kind == NormalizerStep::Kind::kPrepend) return SpacePrefix::kEveryPart;
  }
  for (const PreTokenizerStep& step : spec.pre_tokenizer) {
    if (step.kind == PreTokenizerStep::Kind::kPrefixAlways) return SpacePrefix::kWhereMissing;
    if (step.kind == PreTokenizerStep::Kind::kPrefixFirst) return SpacePrefix::kFirstPart;
  }
  return SpacePrefix::kNone;
}

void set_space_prefix(SpacePrefix prefix, TokenizerSpec& spec) {
  using Kind = PreTokenizerStep::Kind;
  const std::string mark(kSpaceMark);
  spec.strip_leading_space = prefix != SpacePrefix::kNone;
  spec.normalizer.clear();
  spec.pre_tokenizer.clear();
  if (prefix == SpacePrefix::kNone || prefix == SpacePrefix::kEveryPart) {
    if (prefix == SpacePrefix::kEveryPart) spec.normalizer.push_back({NormalizerStep::Kind::kPrepend, "", mark});
    spec.normalizer.push_back({NormalizerStep::Kind::kReplace, " ", mark});
  } else {
    spec.pre_tokenizer.push_back({Kind::kReplaceSpaces, mark});
    spec.pre_tokenizer.push_back({prefix == SpacePrefix::kFirstPart ? Kind::kPrefixFirst : Kind::kPrefixAlways, mark});
  }
}

std::string spell_bytes(std::string_view bytes) {
  std::string piece;
  for (const char byte : bytes) append_utf8(piece, kAlphabet.letters[static_cast<unsigned char>(byte)]);
  return piece;
}

std::string spelt_bytes(std::string_view piece) {
  std::string bytes;
  for (size_t position = 0; position < piece.size();) {
    const char32_t letter = next_code_point(piece, position);
    if (letter >= kAlphabet.bytes.size() || kAlphabet.bytes[letter] < 0) return std::string(piece);
    bytes += static_cast<char>(kAlphabet.bytes[letter]);
  }
  return bytes;
}

}  // namespace lockstep
