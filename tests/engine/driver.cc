#include "engine/driver.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <iterator>
#include <utility>

#include "engine/random_tokens.h"

namespace lockstep {
namespace {

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

std::string difference(const std::vector<OutputToken>& seen, const std::vector<OutputToken>& alone, bool cancelled) {
  for (size_t index = 0; index < std::min(seen.size(), alone.size()); ++index) {
    const OutputToken& a = seen[index];
    const OutputToken& b = alone[index];
    if (a.id != b.id || std::memcmp(&a.logprob, &b.logprob, sizeof(float)) != 0 || !same_bits(a.top, b.top) ||
        !same_bits(a.logits, b.logits) || a.rank != b.rank || a.sampling_mask != b.sampling_mask ||
        a.routed_experts != b.routed_experts) {
      return fmt::format("token {} is {} ({}), and alone {} ({})", index, a.id, a.logprob, b.id, b.logprob);
    }
  }
  if (cancelled ? seen.size() <= alone.size() : seen.size() == alone.size()) return {};
  return fmt::format("{} tokens, and alone {}", seen.size(), alone.size());
}

class AlternatingParity : public TokenConstraint {
 public:
  AlternatingParity(int vocabulary, int tokens) : vocabulary_(vocabulary), tokens_(tokens) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (constrained() < 0) return false;
    std::fill(mask.begin(), mask.end(), 0);
    for (TokenId token = 0; token < vocabulary_; ++token) mask[token / 32] |= allows(token) ? 1U << (token % 32) : 0;
    return true;
  }
  bool accept(TokenId token) override {
    if (!allows(token)) return false;
    accepted_.push_back(token);
    return true;
  }
  void roll_back(int count) override { accepted_.resize(accepted_.size() - count); }
  bool finished() const override { return constrained() == tokens_; }

 protected:
  const std::vector<TokenId>& accepted() const { return accepted_; }

 private:
  // Tokens since the reasoning ended, or -1.
  int constrained() const {
    return static_cast<int>(accepted_.end() - std::find(accepted_.begin(), accepted_.end(), 0)) - 1;
  }
  bool allows(TokenId token) const { return constrained() < 0 || (!finished() && (token + accepted_.back()) % 2 == 1); }

  int vocabulary_;
  int tokens_;
  std::vector<TokenId> accepted_;
};

// After a throw its state is spoilt, so whoever goes on with it draws other tokens.
class TrappedParity final : public AlternatingParity {
 public:
  TrappedParity(int vocabulary, int tokens, TokenId trap, Mishap mishap)
      : AlternatingParity(vocabulary, tokens), trap_(trap), mishap_(mishap) {}

  bool fill_mask(std::span<uint32_t> mask) override {
    if (accepted().empty() || accepted().back() != trap_) return AlternatingParity::fill_mask(mask);
    if (mishap_ == Mishap::kMaskThrows) fail<UsageError>("the mask is trapped");
    std::ranges::fill(mask, 0);
    return true;
  }
  bool accept(TokenId token) override {
    if (!AlternatingParity::accept(token)) return false;
    if (token == trap_ && mishap_ == Mishap::kAcceptThrows) fail<UsageError>("the token is trapped");
    return true;
  }

 private:
  TokenId trap_;
  Mishap mishap_;
};

}  // namespace

void Completion::add(Event&& event) {
  cached_tokens = event.cached_tokens;
  std::ranges::move(event.prompt_scores, std::back_inserter(prompt_scores));
  const auto has_begun = [](const Reply& reply) { return !reply.tokens.empty(); };
  if (!event.prompt_routed_experts.empty() && std::ranges::any_of(replies, has_begun)) {
    fail("the prompt's routed experts came after a reply's first token");
  }
  std::ranges::copy(event.prompt_routed_experts, std::back_inserter(prompt_routed_experts));
  if (!event.hidden.empty()) hidden = std::move(event.hidden);
  if (length(replies) <= event.choice) replies.resize(event.choice + 1);
  std::ranges::move(event.tokens, std::back_inserter(replies[event.choice].tokens));
  replies[event.choice].finish = event.finish;
  replies[event.choice].error = std::move(event.error);
}

Completion complete(Engine& engine, const Request& request) {
  Completion completion;
  std::string error;
  const auto ended = std::make_shared<std::promise<void>>();
  const std::future<void> done = ended->get_future();
  engine.submit(request, [&, ended, unfinished = request.choices](Event&& event) mutable {
    if (event.finish == FinishReason::kError) error = event.error;
    unfinished -= event.finish == FinishReason::kNone ? 0 : 1;
    completion.add(std::move(event));
    if (unfinished == 0) ended->set_value();
  });
  done.wait();
  if (!error.empty()) throw Error(error);
  return completion;
}

Driver::Driver(Executor& executor, const EngineOptions& options, SecondsClock clock, MaskRunner* mask_runner)
    : scheduler_(executor, options, make_drafters(options.speculation, executor), std::move(clock), mask_runner) {}

int Driver::add(const Request& request) {
  scheduler_.validate(request);
  const int id = length(completions_);
  Completion& completion = completions_.emplace_back();
  completion.replies.resize(request.choices);
  scheduler_.add(id, request, [&completion](Event&& event) {
    if (event.finish == FinishReason::kError && !event.is_usage_error) throw Error(event.error);
    if (completion.replies.at(event.choice).finish != FinishReason::kNone) fail("an event came after the last");
    completion.add(std::move(event));
  });
  return id;
}

void Driver::step() {
  scheduler_.advance();
  scheduler_.deliver_events();
  scheduler_.check_memory();
}

void Driver::step_until_tokens(int id, int count) {
  while (tokens_of(id) < count && !ended(id)) step();
}

void Driver::finish() {
  do {
    step();
  } while (!scheduler_.idle());
}

const Completion& Driver::run(const Request& request) {
  const int id = add(request);
  finish();
  return completions_[id];
}

bool Driver::ended(int id) const {
  const std::vector<Reply>& replies = completions_.at(id).replies;
  return std::none_of(replies.begin(), replies.end(), [](const Reply& r) { return r.finish == FinishReason::kNone; });
}

Completion run_alone(Executor& executor, const Request& request) {
  return Driver(executor, kNothingShared).run(request);
}

std::vector<TokenId> ids_of(const Reply& reply) {
  std::vector<TokenId> ids;
  ids.reserve(reply.tokens.size());
  for (const OutputToken& token : reply.tokens) ids.push_back(token.id);
  return ids;
}

std::vector<TokenId> joined(std::vector<TokenId> first, const std::vector<TokenId>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::string difference(const Completion& seen, const Completion& alone) {
  const auto cancelled = [&](int choice) { return seen.replies.at(choice).finish == FinishReason::kCancelled; };
  if (const std::string found = difference(seen.prompt_scores, alone.prompt_scores, cancelled(0)); !found.empty()) {
    return "the prompt's scores: " + found;
  }
  if (!same_bits(seen.hidden, alone.hidden) && !(cancelled(0) && seen.hidden.empty())) return "the hidden state";
  const auto [ours, theirs] = std::ranges::mismatch(seen.prompt_routed_experts, alone.prompt_routed_experts);
  if (ours != seen.prompt_routed_experts.end() || (theirs != alone.prompt_routed_experts.end() && !cancelled(0))) {
    return "the prompt's routed experts";
  }
  for (int choice = 0; choice < length(alone.replies); ++choice) {
    std::string found = difference(seen.replies.at(choice).tokens, alone.replies[choice].tokens, cancelled(choice));
    if (found.empty() && !cancelled(choice) && seen.replies[choice].finish != alone.replies[choice].finish) {
      found = "it ended for another reason";
    }
    if (found.empty() && !cancelled(choice) && seen.replies[choice].error != alone.replies[choice].error) {
      found = "it had another error";
    }
    if (!found.empty()) return fmt::format("choice {}: {}", choice, found);
  }
  return {};
}

EmbeddedSpan made_up_image(int picture, int first, int height, int width, int hidden) {
  EmbeddedSpan span{.first = first, .rows = height * width, .hash = fmt::format("{} {}x{}", picture, height, width)};
  RandomTokens random(picture, 1);
  std::vector<float> values(static_cast<size_t>(span.rows) * hidden);
  for (float& value : values) value = static_cast<float>(random.between(-1000, 1000)) / 1000;
  span.embeddings = std::make_shared<const std::vector<float>>(std::move(values));
  for (int row = 0; row < span.rows; ++row) span.rope_offsets.push_back({0, row / width, row % width});
  return span;
}

std::function<std::unique_ptr<TokenConstraint>()> alternating_parity(int vocabulary, int tokens) {
  return [=] { return std::make_unique<AlternatingParity>(vocabulary, tokens); };
}

std::function<std::unique_ptr<TokenConstraint>()> trapped_parity(int vocabulary, int tokens, TokenId trap,
                                                                 Mishap mishap) {
  return [=] { return std::make_unique<TrappedParity>(vocabulary, tokens, trap, mishap); };
}

}  // namespace lockstep
