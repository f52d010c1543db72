#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/tokenizer_spec.h"

namespace lockstep {

// Turns one word into tokens by merging neighbours, in linear time and little memory for a word of any length.
class BpeModel {
 public:
  struct Symbol {
    TokenId token;  // kNoToken once merged into its left neighbour.
    int32_t previous;
    int32_t next;
    uint32_t begin;  // In bytes of the word.
  };
  struct Candidate {
    uint64_t order;  // Rank, then position.
    TokenId left;
    TokenId right;
    TokenId merged;
  };
  // Working memory, reused from word to word.
  struct Scratch {
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
    std::string spelling;
  };

  // Takes the pieces and scores out of `spec`.
  explicit BpeModel(TokenizerSpec& spec);

  void encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& tokens) const;
  const StringTable& pieces() const { return pieces_; }
  std::optional<TokenId> find(std::string_view piece) const;

 private:
  static constexpr TokenId kNoToken = -1;
  struct Merge {
    TokenId left = kNoToken;
    TokenId right = kNoToken;
    TokenId merged = kNoToken;
    uint32_t rank = 0;
  };
  struct PieceSlot {
    TokenId token = kNoToken;
    uint32_t hash = 0;
  };

  void index_pieces();
  void index_merges(const StringTable& merges);
  size_t piece_slot(std::string_view piece, uint32_t hash) const;
  size_t merge_slot(TokenId left, TokenId right) const;
  TokenId find_ordinary(std::string_view piece) const;
  Merge find_merge(TokenId left, TokenId right, Scratch& scratch) const;
  void split_into_symbols(std::string_view word, std::vector<Symbol>& symbols) const;
  void merge(std::string_view word, Scratch& scratch) const;
  bool encode_in_windows(std::string_view word, size_t window, Scratch& scratch, std::vector<TokenId>& tokens) const;
  bool is_inside_letter(std::string_view word, size_t position) const;
  void propose(int32_t position, Scratch& scratch) const;

  StringTable pieces_;
  std::vector<float> scores_;
  std::vector<bool> is_marker_;
  std::vector<PieceSlot> piece_slots_;  // Both tables use open addressing and are at most half full.
  std::vector<Merge> merge_slots_;
  std::array<TokenId, 256> byte_tokens_{};
  std::optional<TokenId> unknown_;
  size_t longest_piece_ = 0;
  bool byte_level_;
  bool whole_words_first_;
  bool fuse_unknown_;
};

}  // namespace lockstep
