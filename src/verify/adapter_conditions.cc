// Requests with different LoRA adapters, and with none, in one batch and over one prefix cache.
#include <set>
#include <utility>

#include "verify/verifier.h"

namespace lockstep {

void Verifier::check_adapters(Executor& executor) {
  // Each adapter gets the first prompt, so that a cache which mixed them up would show it, and one of the others.
  Baseline baseline = baseline_;
  std::vector<std::pair<int, Request>> mixed;
  std::set<uint64_t> first_logits = {baseline_[0].begin()->second.logits_hash};
  {
    Trial alone(executor, {.prefix_cache = false, .speculation = Speculation::kOff, .overlap_steps = false}, baseline);
    for (int index = 0; index < length(options_.adapters); ++index) {
      for (const int prompt : {0, 1 + index % (length(kFew) - 1)}) {
        Request request = short_request(prompt);
        mixed.emplace_back(prompt, request);
        request.adapter = options_.adapters[index];
        alone.run(Trial::kUncompared, request);
        if (prompt == 0) first_logits.insert(alone.observed().begin()->second.logits_hash);
        mixed.emplace_back(length(baseline), std::move(request));
        baseline.push_back(alone.observed());
      }
    }
  }
  const int adapters = length(options_.adapters);
  const bool differ = length(first_logits) == adapters + 1;
  listener_({"adapter control", differ ? Verdict::kSame : Verdict::kDidNotOccur, adapters + 1,
             fmt::format("{} adapters and the base model give {} different logits for one prompt", adapters,
                         first_logits.size())});

  Trial trial(executor, {.draft_length = 3}, baseline, make_drafters(Speculation::kNgram, executor));
  for (const auto& [index, request] : mixed) {
    trial.add(index, request);
    trial.step();
  }
  trial.scheduler().preempt_youngest();
  trial.finish();
  for (const auto& [index, request] : mixed) trial.add(index, request);
  trial.finish();
  const EngineStatistics seen = trial.statistics();
  conclude("mixed adapters", trial, seen.most_adapters_running > 1 && seen.adapter_loads > executor.facts().adapters,
           fmt::format("up to {} at once beside the base model; {} loads into {} slots; {} tokens cached",
                       seen.most_adapters_running, seen.adapter_loads, executor.facts().adapters,
                       seen.cached_prompt_tokens));
}

}  // namespace lockstep
