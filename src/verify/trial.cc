#include "verify/trial.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <utility>

namespace lockstep {
namespace {

class InformedDrafter final : public Drafter {
 public:
  InformedDrafter(const Baseline& baseline, uint64_t first_seed, int vocabulary)
      : baseline_(baseline), first_seed_(first_seed), vocabulary_(vocabulary) {}

  float confidence(Sequence& /*sequence*/) override { return 1; }
  void learn(Sequence& /*sequence*/, int /*drafted*/, int /*accepted*/) override {}
  bool follows_model() const override { return false; }

  void draft(std::span<const DraftTask> tasks) override {
    for (const DraftTask& task : tasks) {
      Sequence& sequence = *task.sequence;
      const auto& known = baseline_[sequence.request().seed - first_seed_];
      const int right = turn_++ % (task.wanted + 1);
      for (int index = 0; index < task.wanted; ++index) {
        const TokenId token = known.at(length(sequence.tokens) + index).token;
        sequence.drafts.push_back(index == right ? (token + 1) % vocabulary_ : token);
      }
    }
  }

 private:
  const Baseline& baseline_;
  uint64_t first_seed_;
  int vocabulary_;
  int turn_ = 0;
};

class CrampedExecutor final : public Executor {
 public:
  CrampedExecutor(Executor& whole, int pages, int slots) : whole_(whole), facts_(whole.facts()) {
    facts_.capacity.pages = std::min(facts_.capacity.pages, pages);
    facts_.capacity.slots = std::min(facts_.capacity.slots, slots);
  }

  const ExecutorFacts& facts() const override { return facts_; }
  void launch(Program program, const Step& step) override { whole_.launch(program, step); }
  StepResult collect() override { return whole_.collect(); }
  void allow_replay(bool allowed) override { whole_.allow_replay(allowed); }
  void copy_page(int from, int to) override {
    whole_.copy_page(renumber(from, &CacheCapacity::pages), renumber(to, &CacheCapacity::pages));
  }
  void copy_slot(int from, int to) override {
    whole_.copy_slot(renumber(from, &CacheCapacity::slots), renumber(to, &CacheCapacity::slots));
  }

 private:
  int renumber(int number, int CacheCapacity::*count) const {
    return number < facts_.capacity.*count ? number : number - facts_.capacity.*count + whole_.facts().capacity.*count;
  }

  Executor& whole_;
  ExecutorFacts facts_;
};

}  // namespace

uint64_t hash_bytes(const void* data, size_t size) { return XXH3_64bits(data, size); }

Trial::Trial(Executor& executor, const EngineOptions& options, const Baseline& baseline, Drafters drafters)
    : baseline_(baseline), scheduler_(executor, options, std::move(drafters)) {}

void Trial::add(int index, Request request) {
  request.keep_logits_every = 1;
  scheduler_.validate(request);
  observed_.clear();
  const RequestId id = ++last_id_;
  std::vector<int> next(request.choices, length(request.prompt));
  scheduler_.add(id, std::move(request), [this, id, index, next, scored = 0](Event&& event) mutable {
    if (event.finish == FinishReason::kError) throw Error(event.error);
    for (const OutputToken& token : event.prompt_scores) observe(id, index, ++scored, token);
    for (const OutputToken& token : event.tokens) observe(id, index, next[event.choice]++, token);
  });
}

void Trial::observe(RequestId id, int index, int position, const OutputToken& token) {
  const Observation seen{token.id, token.logprob, hash_bytes(token.logits.data(), token.logits.size() * sizeof(float))};
  if (id == last_id_) observed_[position] = seen;
  if (index == kUncompared) return;
  const auto found = baseline_[index].find(position);
  if (found == baseline_[index].end()) return;
  ++compared_;
  const Observation& alone = found->second;
  const bool same_draw =
      seen.token == alone.token && std::bit_cast<uint32_t>(seen.logprob) == std::bit_cast<uint32_t>(alone.logprob);
  if (!difference_.empty() || (same_draw && seen.logits_hash == alone.logits_hash)) return;
  difference_ = fmt::format("request {}, position {}: {}; token {} with logprob {}, and alone token {} with {}", index,
                            position, seen.logits_hash == alone.logits_hash ? "sampling differs" : "the logits differ",
                            seen.token, seen.logprob, alone.token, alone.logprob);
}

void Trial::step() {
  scheduler_.advance();
  scheduler_.deliver_events();
}

void Trial::finish() {
  scheduler_.run_until([] { return false; });
  scheduler_.check_memory();
}

void Trial::run(int index, Request request) {
  add(index, std::move(request));
  finish();
}

Drafters make_informed_drafter(const Baseline& baseline, uint64_t first_seed, int vocabulary) {
  Drafters drafters;
  drafters.push_back(std::make_unique<InformedDrafter>(baseline, first_seed, vocabulary));
  return drafters;
}

std::unique_ptr<Executor> make_cramped_executor(Executor& executor, int pages, int slots) {
  return std::make_unique<CrampedExecutor>(executor, pages, slots);
}

}  // namespace lockstep
