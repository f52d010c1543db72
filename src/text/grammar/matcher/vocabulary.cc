#include "text/grammar/matcher/vocabulary.h"

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <tuple>

#include "base/utf8.h"
#include "text/grammar/matcher/rule.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostPlainChars = 254;

struct Entry {
  std::string_view bytes;
  TokenId token;
  uint8_t chars;
};

// 0 for a token that is not plain.
uint8_t plain_length(std::string_view bytes) {
  const size_t valid = valid_utf8_prefix(bytes);
  // The stream gives nothing back for the start of a character.
  if (!Utf8Stream().push(bytes.substr(valid)).empty()) return 0;
  size_t chars = valid < bytes.size() ? 1 : 0;
  for (size_t position = 0; position < valid; ++chars) {
    if (!is_plain(next_code_point(bytes, position))) return 0;
  }
  return chars > kMostPlainChars ? 0 : chars;
}

TokenTrie make_trie(std::vector<Entry> entries, TokenId spare_bit) {
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(a.bytes, a.token) < std::tie(b.bytes, b.token); });
  TokenTrie trie;
  std::vector<size_t> path;
  std::string_view last;
  const auto leave_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie.nodes[path.back()].end = trie.nodes.size();
  };
  for (const auto& [bytes, token, chars] : entries) {
    if (bytes == last) {
      trie.twins.emplace_back(token, trie.nodes.back().token);
      continue;
    }
    leave_to(std::mismatch(bytes.begin(), bytes.end(), last.begin(), last.end()).first - bytes.begin());
    while (path.size() < bytes.size()) {
      trie.nodes.push_back(
          {spare_bit, 0, static_cast<uint16_t>(path.size()), static_cast<uint8_t>(bytes[path.size()])});
      path.push_back(trie.nodes.size() - 1);
    }
    trie.nodes.back().token = token;
    for (const size_t node : path) trie.nodes[node].longest = std::max(trie.nodes[node].longest, chars);
    last = bytes;
  }
  leave_to(0);
  return trie;
}

}  // namespace

Vocabulary::Vocabulary(Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)), plain_up_to_(1, std::vector<uint32_t>(words())) {
  std::vector<Entry> plain;
  std::vector<Entry> others;
  for (TokenId token = 0; token < tokenizer_.size(); ++token) {
    const std::string_view bytes = tokenizer_.token_bytes(token);
    if (bytes.empty() || bytes.size() > UINT16_MAX || tokenizer_.is_special(token) || tokenizer_.ends_turn(token)) {
      control_tokens_.push_back(token);
      continue;
    }
    longest_bytes_ = std::max(longest_bytes_, static_cast<int>(bytes.size()));
    const uint8_t chars = plain_length(bytes);
    if (chars == 0) {
      others.push_back({bytes, token, UINT8_MAX});
      continue;
    }
    plain.push_back({bytes, token, chars});
    while (longest_plain() < chars) plain_up_to_.emplace_back(words());
    allow_token(plain_up_to_[chars], token);
  }
  for (size_t chars = 1; chars < plain_up_to_.size(); ++chars) {
    std::vector<uint32_t>& mask = plain_up_to_[chars];
    std::transform(mask.begin(), mask.end(), plain_up_to_[chars - 1].begin(), mask.begin(), std::bit_or());
  }
  plain_ = make_trie(std::move(plain), spare_bit());
  others_ = make_trie(std::move(others), spare_bit());
}

}  // namespace lockstep::grammar
