#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "text/grammar.h"

namespace lockstep {
namespace {

class ReasoningLimit : public TokenConstraint {
 public:
  ReasoningLimit(std::unique_ptr<TokenConstraint> rest, int budget, Tokenizer tokenizer, ReplyFormat format)
      : rest_(std::move(rest)),
        budget_(budget),
        tokenizer_(std::move(tokenizer)),
        format_(std::move(format)),
        closing_(tokenizer_.encode(format_.reasoning_close, {.add_special = false})) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    const std::optional<TokenId> forced = forced_token();
    if (!forced) return rest_ && rest_->fill_mask(mask);
    std::fill(mask.begin(), mask.end(), 0);
    mask[*forced / 32] = 1U << (*forced % 32);
    return true;
  }

  bool accept(TokenId token) override {
    const std::optional<TokenId> forced = forced_token();
    if (forced.value_or(token) != token || (rest_ && !rest_->accept(token))) return false;
    places_.push_back({text_.size(), places_.back().forced + (forced ? 1 : 0), places_.back().is_closed});
    const size_t recent = text_.size() - std::min(text_.size(), format_.reasoning_close.size());
    text_ += tokenizer_.token_bytes(token);
    places_.back().is_closed |= text_.find(format_.reasoning_close, recent) != std::string::npos;
    return true;
  }

  void roll_back(int count) override {
    if (count == 0) return;
    if (rest_) rest_->roll_back(count);
    text_.resize(places_[places_.size() - count].start);
    places_.resize(places_.size() - count);
  }

  bool finished() const override { return rest_ && rest_->finished(); }

 private:
  // The state after a token.
  struct Place {
    size_t start = 0;  // of the token in the text
    size_t forced = 0;
    bool is_closed = false;
  };

  std::optional<TokenId> forced_token() {
    const Place place = places_.back();
    if (std::ssize(places_) <= budget_ || place.is_closed || place.forced == closing_.size()) return std::nullopt;
    const size_t start = std::min(text_.find_first_not_of(" \n"), text_.size());
    if (!format_.starts_in_reasoning && !std::string_view(text_).substr(start).starts_with(format_.reasoning_open))
      return std::nullopt;
    // A call that the model has begun in its reasoning may have to go on first.
    if (rest_ && !rest_->accept(closing_[place.forced])) return std::nullopt;
    if (rest_) rest_->roll_back(1);
    return closing_[place.forced];
  }

  std::unique_ptr<TokenConstraint> rest_;
  int budget_;
  Tokenizer tokenizer_;
  ReplyFormat format_;
  std::vector<TokenId> closing_;
  std::string text_;
  std::vector<Place> places_{1};
};

class LimitedGrammar : public Grammar {
 public:
  LimitedGrammar(std::shared_ptr<const Grammar> rest, int budget, Tokenizer tokenizer, ReplyFormat format)
      : rest_(std::move(rest)), budget_(budget), tokenizer_(std::move(tokenizer)), format_(std::move(format)) {}

  std::unique_ptr<TokenConstraint> start() const override {
    return std::make_unique<ReasoningLimit>(rest_ ? rest_->start() : nullptr, budget_, tokenizer_, format_);
  }

 private:
  std::shared_ptr<const Grammar> rest_;
  int budget_;
  Tokenizer tokenizer_;
  ReplyFormat format_;
};

}  // namespace

std::shared_ptr<const Grammar> limit_reasoning(std::shared_ptr<const Grammar> rest, int budget,
                                               const Tokenizer& tokenizer, const ReplyFormat& format) {
  if (format.reasoning_close.empty()) return rest;
  return std::make_shared<LimitedGrammar>(std::move(rest), budget, tokenizer, format);
}

}  // namespace lockstep
