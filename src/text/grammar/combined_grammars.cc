// Grammars made of other grammars.
#include <algorithm>
#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "text/grammar.h"

namespace lockstep {
namespace {

class MadeGrammar : public Grammar {
 public:
  using Maker = std::function<std::unique_ptr<TokenConstraint>()>;
  explicit MadeGrammar(Maker make) : make_(std::move(make)) {}
  std::unique_ptr<TokenConstraint> start() const override { return make_(); }

 private:
  Maker make_;
};

class EitherConstraint : public TokenConstraint {
 public:
  EitherConstraint(const Grammar& first, const Grammar& second) : branches_{{{first.start()}, {second.start()}}} {}

  bool fill_mask(std::span<uint32_t> mask) override {
    std::fill(mask.begin(), mask.end(), 0);
    scratch_.resize(mask.size());
    for (Branch& branch : branches_) {
      if (branch.accepted < accepted_) continue;
      if (!branch.constraint->fill_mask(scratch_)) return false;
      std::transform(mask.begin(), mask.end(), scratch_.begin(), mask.begin(), std::bit_or());
    }
    return true;
  }

  bool accept(TokenId token) override {
    bool taken = false;
    for (Branch& branch : branches_) {
      if (branch.accepted == accepted_ && branch.constraint->accept(token)) {
        ++branch.accepted;
        taken = true;
      }
    }
    if (taken) ++accepted_;
    return taken;
  }

  void roll_back(int count) override {
    accepted_ -= count;
    for (Branch& branch : branches_) {
      if (branch.accepted > accepted_)
        branch.constraint->roll_back(std::exchange(branch.accepted, accepted_) - accepted_);
    }
  }

  bool finished() const override {
    return std::any_of(branches_.begin(), branches_.end(), [this](const Branch& branch) {
      return branch.accepted == accepted_ && branch.constraint->finished();
    });
  }

 private:
  // A branch that has refused a token lags behind until a roll-back reaches it.
  struct Branch {
    std::unique_ptr<TokenConstraint> constraint;
    int accepted = 0;
  };

  std::array<Branch, 2> branches_;
  int accepted_ = 0;
  std::vector<uint32_t> scratch_;
};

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
    if (forced_token().value_or(token) != token || (rest_ && !rest_->accept(token))) return false;
    starts_.push_back(text_.size());
    text_ += tokenizer_.token_bytes(token);
    return true;
  }

  void roll_back(int count) override {
    if (count == 0) return;
    if (rest_) rest_->roll_back(count);
    text_.resize(starts_[starts_.size() - count]);
    starts_.resize(starts_.size() - count);
  }

  bool finished() const override { return rest_ && rest_->finished(); }

 private:
  std::optional<TokenId> forced_token() const {
    const auto over = std::ssize(starts_) - budget_;
    if (over < 0 || over >= std::ssize(closing_)) return std::nullopt;
    const size_t start = std::min(text_.find_first_not_of(" \n"), text_.size());
    const bool opened = format_.starts_in_reasoning || text_.substr(start).starts_with(format_.reasoning_open);
    if (!opened || text_.find(format_.reasoning_close) != std::string::npos) return std::nullopt;
    return closing_[over];
  }

  std::unique_ptr<TokenConstraint> rest_;
  int budget_;
  Tokenizer tokenizer_;
  ReplyFormat format_;
  std::vector<TokenId> closing_;
  std::string text_;
  std::vector<size_t> starts_;  // of each accepted token in the text
};

}  // namespace

std::shared_ptr<const Grammar> either_grammar(std::shared_ptr<const Grammar> first,
                                              std::shared_ptr<const Grammar> second) {
  return std::make_shared<MadeGrammar>([first = std::move(first), second = std::move(second)] {
    return std::make_unique<EitherConstraint>(*first, *second);
  });
}

std::shared_ptr<const Grammar> limit_reasoning(std::shared_ptr<const Grammar> rest, int budget,
                                               const Tokenizer& tokenizer, const ReplyFormat& format) {
  if (format.reasoning_close.empty()) return rest;
  return std::make_shared<MadeGrammar>([rest = std::move(rest), budget, tokenizer, format] {
    return std::make_unique<ReasoningLimit>(rest ? rest->start() : nullptr, budget, tokenizer, format);
  });
}

}  // namespace lockstep
