// The requests and their baseline. conditions.cc holds what is done to them.
#include "verify/verifier.h"

#include <utility>

#include "engine/random_tokens.h"

namespace lockstep {
namespace {

constexpr int kLongestOrdinaryPrompt = 200;

// Greedy, filtered, penalised, and confined to two tokens, which makes a reply that repeats itself.
SamplingSettings varied_settings(int index, RandomTokens& random) {
  switch (index % 4) {
    case 0:
      return {.temperature = 0};
    case 1:
      return {.temperature = 0.8F, .top_k = 40, .top_p = 0.9F};
    case 2:
      return {.min_p = 0.02F, .repetition_penalty = 1.2F, .frequency_penalty = 0.3F, .presence_penalty = 0.2F};
    default:
      const std::vector<TokenId> favoured = random.draw(2);
      return {.logit_bias = {{favoured[0], 100.0F}, {favoured[1], 100.0F}}};
  }
}

}  // namespace

Verifier::Verifier(const VerifyOptions& options, Listener listener)
    : options_(options), listener_(std::move(listener)) {}

void Verifier::make_requests(const ExecutorFacts& facts) {
  const int needed = options_.longest_prompt + options_.reply_tokens + kVerifyContextSlack;
  if (facts.context < needed) {
    fail("these checks need a context of {} tokens, not {}; lower --longest-prompt", needed, facts.context);
  }
  if (facts.max_sequences < options_.sequences) {
    fail("only {} sequences fit at once; lower --sequences", facts.max_sequences);
  }
  // The replies of the first few cross a page's end, start on one, and start inside the first page.
  const std::array<int, kFew.size()> first_lengths{kPageTokens - 5, options_.longest_prompt, kPageTokens, 9};
  RandomTokens random(options_.seed, facts.vocabulary);
  int prompt_tokens = 0;
  for (int index = 0; index < std::max(options_.sequences, length(kFew)); ++index) {
    const int tokens = index < length(kFew)
                           ? first_lengths[index]
                           : random.between(1, std::min(options_.longest_prompt, kLongestOrdinaryPrompt));
    prompt_tokens += tokens;
    requests_.push_back(
        {.prompt = random.draw(tokens), .sampling = varied_settings(index, random), .seed = options_.seed + index});
  }
  // Under load, the first to arrive must still be running when the last prompt has been read.
  const int rows_per_step = std::max(1, std::min(facts.max_step_rows / 2, facts.max_step_rows - options_.sequences));
  const int wait = std::min(prompt_tokens / rows_per_step, kVerifyContextSlack);
  for (Request& request : requests_) request.max_tokens = options_.reply_tokens + wait;
}

Request Verifier::short_request(int index) const {
  Request request = requests_[index];
  request.max_tokens = options_.reply_tokens;
  return request;
}

void Verifier::conclude(const std::string& name, const Trial& trial, bool occurred, const std::string& evidence) const {
  Verdict verdict = occurred && trial.compared() > 0 ? Verdict::kSame : Verdict::kDidNotOccur;
  if (!trial.difference().empty()) verdict = Verdict::kDiffers;
  listener_({name, verdict, trial.compared(), evidence, trial.difference()});
}

void Verifier::pass_over(const std::string& name, const std::string& reason) const {
  listener_({.name = name, .verdict = Verdict::kNotApplicable, .evidence = reason});
}

void Verifier::check_all(Executor& executor, const std::function<int64_t()>& replayed_steps) {
  make_requests(executor.facts());
  run_alone(executor);
  check_control(executor);
  check_load(executor, false);
  check_overlap(executor);
  check_late_masks(executor);
  for (const int rows : {1, 7, 61}) check_chunks(executor, rows);
  check_cache(executor);
  check_cached_reply(executor);
  check_choices(executor);
  check_host_tier(executor);
  for (int draft_length = 1; draft_length <= kMaxTentative; ++draft_length) check_drafts(executor, draft_length);
  check_drafter(executor, Speculation::kNgram, "n-gram drafts");
  check_drafter(executor, Speculation::kMtp, "MTP drafts");
  for (const bool prefix_cache : {false, true}) check_preemption(executor, prefix_cache);
  for (const bool replay : {true, false}) check_graphs(executor, replayed_steps, replay);
  check_scoring(executor);
  check_cached_scores(executor);
  check_hidden_states(executor);
  if (!options_.adapters.empty()) check_adapters(executor);
  check_load(executor, true);
}

std::string Verifier::digest() const {
  std::vector<uint64_t> hashes;
  for (const int index : kFew) {
    const int first = length(requests_[index].prompt);
    for (int position = first; position < first + options_.reply_tokens; ++position) {
      hashes.push_back(baseline_[index].at(position).logits_hash);
    }
  }
  return fmt::format("{:016x}", hash_bytes(hashes.data(), hashes.size() * sizeof(uint64_t)));
}

}  // namespace lockstep
