#include "text/bpe/added_token_finder.h"

#include "base/error.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTokenBytes = 1024;

bool stands_alone(std::string_view text, size_t begin, size_t end) {
  return (begin == 0 || !is_word_character(previous_code_point(text, begin))) &&
         (end == text.size() || !is_word_character(next_code_point(text, end)));
}

}  // namespace

void AddedTokenFinder::add(AddedToken token) {
  if (token.text.empty() || !is_valid_utf8(token.text)) return;
  if (token.text.size() > kMaxTokenBytes) fail("added token {} is longer than {} bytes", token.id, kMaxTokenBytes);
  starts_token_[static_cast<unsigned char>(token.text[0])] = true;
  uint32_t node = 0;
  for (const char byte : token.text) {
    uint32_t next = child(node, byte);
    if (next == 0) {
      next = static_cast<uint32_t>(trie_.size());
      trie_[node].children.emplace_back(byte, next);
      trie_.emplace_back();
    }
    node = next;
  }
  trie_[node].token = static_cast<int32_t>(tokens_.size());
  tokens_.push_back(std::move(token));
}

uint32_t AddedTokenFinder::child(uint32_t node, char byte) const {
  for (const auto& [label, next] : trie_[node].children) {
    if (label == byte) return next;
  }
  return 0;
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::find_next(std::string_view text, size_t position,
                                                                   const Filter& accept) const {
  if (empty()) return std::nullopt;
  for (size_t begin = position; begin < text.size(); ++begin) {
    if (!starts_token_[static_cast<unsigned char>(text[begin])]) continue;
    const AddedToken* longest = nullptr;
    uint32_t node = 0;
    for (size_t end = begin; end < text.size() && (node = child(node, text[end])) != 0; ++end) {
      if (trie_[node].token < 0) continue;
      const AddedToken& token = tokens_[trie_[node].token];
      if (accept(token, begin) && (!token.single_word || stands_alone(text, begin, end + 1))) longest = &token;
    }
    if (longest == nullptr) continue;
    Match match{begin, begin + longest->text.size(), longest->id};
    if (longest->strip_left) match.begin = skip_back(text, begin, is_whitespace, position);
    if (longest->strip_right) match.end = skip_forward(text, match.end, is_whitespace);
    return match;
  }
  return std::nullopt;
}

}  // namespace lockstep
