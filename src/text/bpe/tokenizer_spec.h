#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/utf8.h"
#include "text/tokenizer.h"

namespace lockstep {

inline constexpr std::string_view kSpaceMark = "\u2581";  // How SentencePiece spells a space.
inline constexpr int64_t kMaxVocabulary = 1 << 22;

// Many short strings in one buffer: a vocabulary loads without an allocation for each token.
class StringTable {
 public:
  size_t size() const { return spans_.size(); }
  std::string_view operator[](size_t index) const { return {bytes_.data() + spans_[index].begin, spans_[index].size}; }

  void push_back(std::string_view text) { set(size(), text); }
  // Entries that were skipped are empty.
  void set(size_t index, std::string_view text) {
    if (index >= spans_.size()) spans_.resize(index + 1);
    spans_[index] = {static_cast<uint32_t>(bytes_.size()), static_cast<uint32_t>(text.size())};
    bytes_ += text;
  }

 private:
  struct Span {
    uint32_t begin = 0;
    uint32_t size = 0;
  };
  std::string bytes_;
  std::vector<Span> spans_;
};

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

// Of all that a tokenizer's files say, and of the Unicode tables that its patterns and normalisers use.
uint64_t spec_hash(const TokenizerSpec& spec);

// Where a SentencePiece vocabulary puts a space before text. Added tokens cut a text into parts.
enum class SpacePrefix : uint8_t {
  kNone,
  kEveryPart,     // As SentencePiece and llama.cpp do.
  kWhereMissing,  // Before each part that does not begin with one: Metaspace's "always".
  kFirstPart,     // The same for the text's start alone: Metaspace's "first".
};

SpacePrefix find_space_prefix(const TokenizerSpec& spec);
// Replaces the normalizers and pre-tokenizers with those of plain SentencePiece.
void set_space_prefix(SpacePrefix prefix, TokenizerSpec& spec);

// GPT-2's alphabet spells every byte as one printable character.
std::string spell_bytes(std::string_view bytes);
// The bytes that `piece` spells, or the piece itself if it is not in that alphabet.
std::string spelt_bytes(std::string_view piece);

}  // namespace lockstep
