#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/utf8.h"
#include "text/bpe/string_table.h"
#include "text/tokenizer.h"

namespace lockstep {

inline constexpr std::string_view kSpaceMark = "\u2581";  // How SentencePiece spells a space.
inline constexpr int64_t kMaxVocabulary = 1 << 22;

// A token found in the text before BPE runs.
struct AddedToken {
  std::string text;
  TokenId id = 0;
  bool special = false;
  bool normalized = false;  // Looked for after normalisation.
  bool strip_left = false;  // Swallows the whitespace on that side.
  bool strip_right = false;
  bool single_word = false;
  bool marker = false;  // Gives a conversation its structure, so users cannot write it. All special tokens do.
};

struct NormalizerStep {
  enum class Kind { kUnicode, kLowercase, kPrepend, kReplace };
  Kind kind;
  std::string pattern;  // A regular expression, for kReplace.
  std::string text;     // For kPrepend and kReplace.
  NormalForm form = NormalForm::kNfc;
};

// Where the matches of a split pattern go.
enum class SplitBehavior { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

struct PreTokenizerStep {
  enum class Kind { kSplit, kPrefixAlways, kPrefixFirst, kReplaceSpaces };
  Kind kind;
  std::string text;  // The regular expression, the prefix for words that lack it, or the replacement.
  SplitBehavior behavior = SplitBehavior::kIsolated;
  bool invert = false;
};

// A tokenizer as its files describe it, whichever format they have.
struct TokenizerSpec {
  StringTable pieces;         // By id, spelt as in the file.
  StringTable merges;         // The left and the right half of each merge, best first.
  std::vector<float> scores;  // Instead of merges: any two pieces that spell a third merge, highest score first.
  bool byte_level = false;    // Pieces spell bytes in GPT-2's printable alphabet.
  bool byte_fallback = false;
  bool whole_words_first = false;  // A word that is a piece skips the merges.
  bool fuse_unknown = false;
  std::optional<TokenId> unknown_piece;
  bool strip_leading_space = false;  // When decoding.

  std::vector<AddedToken> added;
  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  std::vector<TokenId> prefix;  // What add_special puts around a text.
  std::vector<TokenId> suffix;
  TokenizerInfo info;
};

}  // namespace lockstep
