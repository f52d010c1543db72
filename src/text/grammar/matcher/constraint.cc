#include "text/grammar/matcher/constraint.h"

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "text/grammar/matcher/lookahead.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kCachedMasks = 64;
constexpr size_t kWorkWorthCaching = 4000;
constexpr size_t kMostRollBack = 32;

class Constraint : public TokenConstraint {
 public:
  Constraint(std::shared_ptr<const TokenGrammar> grammar, ParserState start)
      : grammar_(std::move(grammar)), vocabulary_(*grammar_->vocabulary), lookahead_(vocabulary_) {
    history_.push_back(std::move(start));
  }

  bool fill_mask(std::span<uint32_t> mask) override {
    const uint64_t state = lookahead_.stand_at(history_.back());
    if (!last_mask_ || state != last_state_) last_mask_ = grammar_->masks.find(state);
    if (!last_mask_) work_out_mask(state);
    last_state_ = state;
    const auto end = std::copy_n(last_mask_->begin(), std::min(last_mask_->size(), mask.size()), mask.begin());
    std::fill(end, mask.end(), 0);
    return true;
  }

  bool accept(TokenId token) override {
    const Tokenizer& tokenizer = vocabulary_.tokenizer();
    const ParserState& state = history_.back();
    if (token < 0 || token >= tokenizer.size()) return false;
    ParserState next;
    if (is_text(token)) {
      // The look-ahead is stricter in one thing, the length of a run of whitespace.
      lookahead_.stand_at(state);
      if (lookahead_.allows(tokenizer.token_bytes(token))) next = after_text(state, tokenizer.token_bytes(token));
      if (next.is_dead()) return false;
    } else {
      if (!state.is_complete || !(grammar_->is_open || tokenizer.ends_turn(token))) return false;
      if (grammar_->is_open) next = state;
    }
    history_.push_back(std::move(next));
    if (history_.size() > kMostRollBack + 1) history_.pop_front();
    return true;
  }

  void roll_back(int count) override {
    if (count >= std::ssize(history_)) fail("a grammar cannot take back {} tokens", count);
    history_.resize(history_.size() - count);
  }

  bool finished() const override { return history_.back().is_dead(); }

 private:
  bool is_text(TokenId token) const {
    const auto has = [token](const std::vector<TokenId>& list) {
      return std::binary_search(list.begin(), list.end(), token);
    };
    return !has(vocabulary_.control_tokens()) || has(grammar_->markers);
  }

  void work_out_mask(uint64_t state) {
    const Tokenizer& tokenizer = vocabulary_.tokenizer();
    const auto mask = std::make_shared<std::vector<uint32_t>>(vocabulary_.words());
    const size_t work = lookahead_.fill(*mask);
    for (const TokenId marker : grammar_->markers) {
      if (lookahead_.allows(tokenizer.token_bytes(marker))) allow_token(*mask, marker);
    }
    if (history_.back().is_complete) {
      for (const TokenId token : grammar_->is_open ? vocabulary_.control_tokens() : tokenizer.info().end_of_turn) {
        if (token < tokenizer.size() && !is_text(token)) allow_token(*mask, token);
      }
    }
    last_mask_ = mask;
    if (work >= kWorkWorthCaching) grammar_->masks.add(state, mask);
  }

  std::shared_ptr<const TokenGrammar> grammar_;
  const Vocabulary& vocabulary_;
  Lookahead lookahead_;
  std::deque<ParserState> history_;  // after each of the last tokens; dead after the one that ends the turn
  uint64_t last_state_ = 0;
  MaskCache::Mask last_mask_;
};

}  // namespace

MaskCache::Mask MaskCache::find(uint64_t state) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::find_if(masks_.begin(), masks_.end(), [state](const auto& entry) { return entry.first == state; });
  if (found == masks_.end()) return nullptr;
  masks_.splice(masks_.begin(), masks_, found);
  return found->second;
}

void MaskCache::add(uint64_t state, Mask mask) {
  const std::lock_guard lock(mutex_);
  masks_.emplace_front(state, std::move(mask));
  if (masks_.size() > kCachedMasks) masks_.pop_back();
}

std::unique_ptr<TokenConstraint> make_constraint(std::shared_ptr<const TokenGrammar> grammar, ParserState start) {
  return std::make_unique<Constraint>(std::move(grammar), std::move(start));
}

}  // namespace lockstep::grammar
