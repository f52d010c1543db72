#include "text/bpe/bpe_model.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {
namespace {

constexpr size_t kFirstWindowBytes = 16 << 10;

uint32_t hash_piece(std::string_view piece) { return static_cast<uint32_t>(std::hash<std::string_view>()(piece)); }

// Higher scores get lower ranks.
uint32_t rank_of_score(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);
  return bits >> 31U != 0 ? bits : 0x7FFFFFFFU - bits;
}

constexpr auto kComesLater = [](const BpeModel::Candidate& a, const BpeModel::Candidate& b) {
  return a.order > b.order;
};

}  // namespace

BpeModel::BpeModel(TokenizerSpec& spec)
    : pieces_(std::move(spec.pieces)),
      scores_(std::move(spec.scores)),
      is_marker_(pieces_.size()),
      unknown_(spec.unknown_piece),
      byte_level_(spec.byte_level),
      whole_words_first_(spec.whole_words_first),
      fuse_unknown_(spec.fuse_unknown) {
  for (const AddedToken& token : spec.added) {
    if (static_cast<size_t>(token.id) < is_marker_.size()) is_marker_[token.id] = token.marker;
  }
  index_pieces();
  index_merges(spec.merges);
  byte_tokens_.fill(kNoToken);
  if (!byte_level_ && !spec.byte_fallback) return;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string piece =
        byte_level_ ? spell_bytes(std::string(1, static_cast<char>(byte))) : fmt::format("<0x{:02X}>", byte);
    byte_tokens_[byte] = find(piece).value_or(kNoToken);
  }
}

void BpeModel::index_pieces() {
  piece_slots_.resize(std::bit_ceil(2 * pieces_.size() + 1));
  for (size_t token = 0; token < pieces_.size(); ++token) {
    if (pieces_[token].empty()) continue;
    longest_piece_ = std::max(longest_piece_, pieces_[token].size());
    const uint32_t hash = hash_piece(pieces_[token]);
    piece_slots_[piece_slot(pieces_[token], hash)] = {static_cast<TokenId>(token), hash};
  }
}

void BpeModel::index_merges(const StringTable& merges) {
  merge_slots_.resize(std::bit_ceil(merges.size() + 1));
  std::string joined;
  for (size_t rank = 0; rank < merges.size() / 2; ++rank) {
    joined.assign(merges[2 * rank]).append(merges[2 * rank + 1]);
    const auto left = find(merges[2 * rank]);
    const auto right = find(merges[2 * rank + 1]);
    const auto merged = find(joined);
    // Converters prune tokens and leave their merges behind; such a merge can never apply.
    if (!left || !right || !merged) continue;
    merge_slots_[merge_slot(*left, *right)] = {*left, *right, *merged, static_cast<uint32_t>(rank)};
  }
}

size_t BpeModel::piece_slot(std::string_view piece, uint32_t hash) const {
  for (size_t slot = hash;; ++slot) {
    slot &= piece_slots_.size() - 1;
    const PieceSlot& entry = piece_slots_[slot];
    if (entry.token == kNoToken || (entry.hash == hash && pieces_[entry.token] == piece)) return slot;
  }
}

size_t BpeModel::merge_slot(TokenId left, TokenId right) const {
  const uint64_t pair = static_cast<uint64_t>(left) << 22U | static_cast<uint64_t>(right);
  for (size_t slot = pair * 0x9E3779B97F4A7C15ULL >> 38U;; ++slot) {
    slot &= merge_slots_.size() - 1;
    const Merge& entry = merge_slots_[slot];
    if (entry.left == kNoToken || (entry.left == left && entry.right == right)) return slot;
  }
}

std::optional<TokenId> BpeModel::find(std::string_view piece) const {
  const TokenId token = piece_slots_[piece_slot(piece, hash_piece(piece))].token;
  return token == kNoToken ? std::nullopt : std::optional(token);
}

// Ordinary text must never merge into a control token.
TokenId BpeModel::find_ordinary(std::string_view piece) const {
  const auto token = find(piece);
  return token && !is_marker_[*token] ? *token : kNoToken;
}

BpeModel::Merge BpeModel::find_merge(TokenId left, TokenId right, Scratch& scratch) const {
  if (scores_.empty()) return merge_slots_[merge_slot(left, right)];
  const TokenId merged = find_ordinary(scratch.spelling.assign(pieces_[left]).append(pieces_[right]));
  return merged == kNoToken ? Merge() : Merge{left, right, merged, rank_of_score(scores_[merged])};
}

bool BpeModel::is_inside_letter(std::string_view word, size_t position) const {
  return !byte_level_ && position < word.size() && is_continuation_byte(word[position]);
}

void BpeModel::split_into_symbols(std::string_view word, std::vector<Symbol>& symbols) const {
  const auto byte_token = [this](char byte) { return byte_tokens_[static_cast<unsigned char>(byte)]; };
  const auto add = [&symbols](TokenId token, size_t begin) {
    const auto position = static_cast<int32_t>(symbols.size());
    symbols.push_back({token, position - 1, position + 1, static_cast<uint32_t>(begin)});
  };
  bool after_unknown = false;
  for (size_t end = 0; end < word.size();) {
    const size_t begin = end++;
    while (is_inside_letter(word, end)) ++end;
    const std::string_view letter = word.substr(begin, end - begin);
    const TokenId token = byte_level_ ? byte_token(letter[0]) : find(letter).value_or(kNoToken);
    const bool known = token != kNoToken ||
                       std::all_of(letter.begin(), letter.end(), [&](char c) { return byte_token(c) != kNoToken; });
    if (token != kNoToken) {
      add(token, begin);
    } else if (known) {
      for (size_t at = begin; at < end; ++at) add(byte_token(word[at]), at);
    } else if (unknown_ && !(fuse_unknown_ && after_unknown)) {
      add(*unknown_, begin);
    }
    after_unknown = !known;
  }
  if (!symbols.empty()) symbols.back().next = -1;
}

void BpeModel::propose(int32_t position, Scratch& scratch) const {
  if (position < 0 || scratch.symbols[position].next < 0) return;
  const Symbol& symbol = scratch.symbols[position];
  const Merge merge = find_merge(symbol.token, scratch.symbols[symbol.next].token, scratch);
  if (merge.merged == kNoToken) return;
  const uint64_t order = static_cast<uint64_t>(merge.rank) << 32U | static_cast<uint32_t>(position);
  scratch.heap.push_back({order, merge.left, merge.right, merge.merged});
  std::push_heap(scratch.heap.begin(), scratch.heap.end(), kComesLater);
}

// Leaves the word's tokens in `scratch.symbols`.
void BpeModel::merge(std::string_view word, Scratch& scratch) const {
  std::vector<Symbol>& symbols = scratch.symbols;
  symbols.clear();
  split_into_symbols(word, symbols);
  for (size_t position = 0; position < symbols.size(); ++position) propose(static_cast<int32_t>(position), scratch);

  while (!scratch.heap.empty()) {
    std::pop_heap(scratch.heap.begin(), scratch.heap.end(), kComesLater);
    const Candidate candidate = scratch.heap.back();
    scratch.heap.pop_back();
    const auto position = static_cast<int32_t>(candidate.order & 0xFFFFFFFFU);
    Symbol& left = symbols[position];
    const bool outdated = left.token != candidate.left || left.next < 0 || symbols[left.next].token != candidate.right;
    if (outdated) continue;
    Symbol& right = symbols[left.next];
    left.token = candidate.merged;
    left.next = right.next;
    right.token = kNoToken;
    if (left.next >= 0) symbols[left.next].previous = position;
    propose(left.previous, scratch);
    propose(position, scratch);
  }
  std::erase_if(symbols, [](const Symbol& symbol) { return symbol.token == kNoToken; });
}

// Merging needs some 40 bytes for each byte, and SentencePiece makes one word of a whole text. So a long word is merged
// in overlapping windows. This is exact because of a property of BPE: a list of tokens is a text's encoding if every
// pair of neighbours is the encoding of the text that the pair spells. So two windows may be joined if the later one
// begins with the token that the earlier one found there. Returns false if one does not; a larger window is then tried.
bool BpeModel::encode_in_windows(std::string_view word, size_t window, Scratch& scratch,
                                 std::vector<TokenId>& tokens) const {
  const std::vector<Symbol>& symbols = scratch.symbols;
  std::string_view previous;
  for (TokenId expected = kNoToken;;) {
    size_t size = std::min(window, word.size());
    while (is_inside_letter(word, size)) ++size;
    // The slowest prompts are runs of one character, whose windows are all alike: reuse the last one's tokens.
    if (const std::string_view text = word.substr(0, size); std::exchange(previous, text) != text) merge(text, scratch);
    if (expected != kNoToken && symbols.front().token != expected) return false;
    const auto overlap = size == word.size() ? symbols.end() : std::ranges::find_if(symbols, [&](const Symbol& symbol) {
      return symbol.begin >= window - window / 8 && !is_inside_letter(word, symbol.begin);
    });
    for (auto symbol = symbols.begin(); symbol != overlap; ++symbol) tokens.push_back(symbol->token);
    if (overlap == symbols.end()) return size == word.size();
    expected = overlap->token;
    word.remove_prefix(overlap->begin);
  }
}

void BpeModel::encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& tokens) const {
  if (whole_words_first_ && word.size() <= longest_piece_) {
    const TokenId token = byte_level_ ? find_ordinary(spell_bytes(word)) : find_ordinary(word);
    if (token != kNoToken) return tokens.push_back(token);
  }
  const size_t before = tokens.size();
  for (size_t window = kFirstWindowBytes; !encode_in_windows(word, window, scratch, tokens); window *= 4) {
    tokens.resize(before);
  }
}

}  // namespace lockstep
