#include "verify/trial.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <utility>

namespace lockstep {

uint64_t hash_bytes(const void* data, size_t size) { return XXH3_64bits(data, size); }

Trial::Trial(Executor& executor, const EngineOptions& options, const Baseline& baseline, Drafters drafters,
             MaskRunner* mask_runner)
    : baseline_(baseline), scheduler_(executor, options, std::move(drafters), steady_seconds, mask_runner) {}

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

}  // namespace lockstep
