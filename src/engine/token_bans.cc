#include "engine/token_bans.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

TokenId last_but_one(const std::vector<TokenId>& sequence) { return sequence[sequence.size() - 2]; }

}  // namespace

std::vector<uint32_t> token_mask(TokenSpan tokens, int vocabulary) {
  std::vector<uint32_t> mask(ceil_div(vocabulary, 32));
  for (const TokenId token : tokens) mask[token / 32] |= 1U << token % 32;
  return mask;
}

TokenBans::TokenBans(std::vector<TokenId> tokens, std::vector<std::vector<TokenId>> sequences)
    : tokens_(std::move(tokens)), sequences_(std::move(sequences)) {
  std::ranges::sort(tokens_);
  std::ranges::stable_sort(sequences_, {}, last_but_one);
  for (const auto& sequence : sequences_) context_ = std::max(context_, length(sequence) - 1);
}

std::vector<TokenId> TokenBans::after(TokenSpan text) const {
  std::vector<TokenId> banned;
  for (auto sequence = std::ranges::lower_bound(sequences_, text.back(), {}, last_but_one);
       sequence != sequences_.end() && last_but_one(*sequence) == text.back(); ++sequence) {
    const TokenSpan start = TokenSpan(*sequence).first(sequence->size() - 1);
    if (start.size() <= text.size() && std::ranges::equal(start, text.last(start.size()))) {
      banned.push_back(sequence->back());
    }
  }
  return banned;
}

}  // namespace lockstep
