// Conditions for the outputs of prompts that come without logits: recorded scores and hidden states.
#include <algorithm>
#include <utility>

#include "engine/random_tokens.h"
#include "verify/verifier.h"

namespace lockstep {
namespace {

constexpr int kChoices = 4;
constexpr int kChoiceTokens = 9;

struct Outcome {
  std::vector<std::vector<uint64_t>> hashes;  // for each request, of each of its outputs
  EngineStatistics statistics;
};

Outcome read_prompts(Executor& executor, EngineOptions options, const std::vector<Request>& requests, bool together) {
  options.speculation = Speculation::kOff;
  Outcome outcome;
  outcome.hashes.resize(requests.size());
  Scheduler scheduler(executor, options);
  for (size_t index = 0; index < requests.size(); ++index) {
    scheduler.validate(requests[index]);
    scheduler.add(index, requests[index], [&hashes = outcome.hashes[index]](const Event& event) {
      if (event.finish == FinishReason::kError) throw Error(event.error);
      if (!event.hidden.empty()) hashes.push_back(hash_bytes(event.hidden.data(), event.hidden.size() * sizeof(float)));
      for (const OutputToken& score : event.prompt_scores) {
        std::vector<TokenLogprob> all = score.top;
        all.push_back({score.id, score.logprob});
        hashes.push_back(hash_bytes(all.data(), all.size() * sizeof(TokenLogprob)));
      }
    });
    if (!together || index + 1 == requests.size()) scheduler.run_until([] { return false; });
  }
  scheduler.check_memory();
  outcome.statistics = scheduler.statistics();
  return outcome;
}

ConditionResult compare(std::string name, const Outcome& seen, const Outcome& alone, bool occurred,
                        std::string evidence) {
  ConditionResult result{std::move(name), occurred ? Verdict::kSame : Verdict::kDidNotOccur, 0, std::move(evidence)};
  for (const auto& hashes : seen.hashes) result.positions += length(hashes);
  const auto [request, other] = std::ranges::mismatch(seen.hashes, alone.hashes);
  if (request == seen.hashes.end()) return result;
  result.verdict = Verdict::kDiffers;
  result.difference = fmt::format("request {}: output {} differs", request - seen.hashes.begin(),
                                  std::ranges::mismatch(*request, *other).in1 - request->begin());
  return result;
}

}  // namespace

void Verifier::check_cached_scores(Executor& executor) {
  RandomTokens random(options_.seed + 1, executor.facts().vocabulary);
  const std::vector<TokenId> context = random.draw(options_.longest_prompt);
  std::vector<Request> choices(kChoices, {.max_tokens = 0, .top_logprobs = 5, .score_prompt = true});
  for (Request& choice : choices) choice.prompt = random.extend(context, kChoiceTokens);
  const Outcome alone = read_prompts(executor, {.prefix_cache = false}, choices, false);
  for (const bool together : {true, false}) {
    const Outcome seen = read_prompts(executor, {}, choices, together);
    const int64_t computed = seen.statistics.computed_tokens;
    listener_(compare(together ? "choices at once" : "choices in turn", seen, alone,
                      computed < alone.statistics.computed_tokens,
                      fmt::format("{} of {} scored tokens were computed", computed, seen.statistics.prompt_tokens)));
  }
}

void Verifier::check_hidden_states(Executor& executor) {
  constexpr int kStepRows = 61;
  std::vector<Request> prompts;
  for (int round = 0; round < 2; ++round) {
    for (const int index : kFew)
      prompts.push_back({.prompt = requests_[index].prompt, .max_tokens = 0, .keep_hidden = true});
  }
  const Outcome alone = read_prompts(executor, {.prefix_cache = false}, prompts, false);
  const Outcome seen = read_prompts(executor, {.step_rows = kStepRows}, prompts, true);
  const EngineStatistics& statistics = seen.statistics;
  listener_(compare("hidden states", seen, alone, statistics.most_sequences_in_step > 1,
                    fmt::format("up to {} prompts in a step; {} tokens came from the cache",
                                statistics.most_sequences_in_step, statistics.cached_prompt_tokens)));
}

}  // namespace lockstep
