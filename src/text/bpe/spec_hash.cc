#include "text/bpe/spec_hash.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <array>

#include "base/hasher.h"

namespace lockstep {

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

}  // namespace lockstep
