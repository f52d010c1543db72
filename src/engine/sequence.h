#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/mask_job.h"
#include "engine/ngram_index.h"
#include "engine/prefix_cache.h"
#include "engine/request.h"
#include "engine/sampling_state.h"

namespace lockstep {

class Drafter;
class Restoration;
struct Sequence;

// The share of a drafter's recent guesses that were right.
class HitRate {
 public:
  // `memory` is about how many guesses count; the prior weighs as two.
  HitRate(float prior, float memory) : hits_(2 * prior), decay_(1 - 1 / memory) {}

  float rate() const { return hits_ / guesses_; }
  void add(bool hit) { add_share(hit ? 1 : 0); }
  void add_share(float share_of_a_hit) {
    hits_ = hits_ * decay_ + share_of_a_hit;
    guesses_ = guesses_ * decay_ + 1;
  }

 private:
  float hits_;
  float guesses_ = 2;
  float decay_;
};

// A request that the scheduler has taken on: what its choices have in common.
struct AcceptedRequest {
  RequestId id = 0;
  Request request;
  EventSink sink;
  std::optional<CacheScope> scope;  // unset if it neither reads nor fills the prefix cache
  std::vector<SpanKey> span_keys;
  std::vector<RopePosition> rope_positions;  // see prompt_rope_positions
  int unfinished_choices = 0;
  bool started = false;
  int cached_tokens = 0;
  const Sequence* prompt_reader = nullptr;  // the choice whose prefill the others are waiting for
  std::shared_ptr<const NgramIndex> prompt_ngrams;
  int reported_scores = 0;
  // Another request's scored prompt, whose first `followed_rows` rows this one waits for.
  std::weak_ptr<Sequence> followed;
  int followed_rows = 0;
};

// Where a constrained reply stands. It outlasts preemption.
struct Masking {
  std::shared_ptr<MaskJob> job;
  bool ready = false;  // the job is back, with the mask of the token that is drawn next
  // Once the reply has ended: why, and with which token. Both are reported when the constraint has taken that token.
  FinishReason ending = FinishReason::kNone;
  OutputToken last_token;
  int drafts_from = 0;  // the length below which it gets no drafts, because a mask was late
};

// A sequence's routed experts on their way to events and to the prefix cache's records.
struct RoutedExperts {
  int next_row = 0;               // the first row of the prompt that is still to be reported, or the prompt's last
  std::vector<uint16_t> drawing;  // of the rows that its next tokens are drawn from: one, and then its drafts'
  std::vector<uint16_t> unrecorded;
  int unrecorded_from = 0;
};

// One choice of a request, waiting or running.
struct Sequence {
  std::shared_ptr<AcceptedRequest> job;
  int choice = 0;
  uint64_t arrival = 0;                   // of one tenant, earlier ones are admitted first and preempted last
  std::vector<TokenId> tokens;            // from admission: the prompt, then the reply as far as it is known
  int end = 0;                            // the most tokens it may reach
  int next_score = 0;                     // the first prompt row that has still to be scored, or the prompt's last row
  std::optional<SamplingState> sampling;  // while it runs
  std::optional<Masking> masking;         // from its first admission, if it has a constraint
  std::optional<RoutedExperts> routed;    // if the request wants them
  bool hidden_due = false;
  bool finished = false;
  bool rechecked = false;  // it met a NaN once, and goes on without the prefix cache and drafts

  uint64_t admitted_at = 0;   // the latest time; both count the scheduler's ticks
  uint64_t waited_since = 0;  // when its tenant began to wait for that admission
  int64_t turn_end = 0;       // see begin_turn
  int furthest = 0;           // the most tokens that it had computed when it was preempted

  Holding memory;
  std::shared_ptr<Restoration> restoration;  // while its prefix is read from disk; it then takes no rows
  int adapter_slot = 0;                      // while it runs with an adapter
  std::vector<int> pauses;                   // lengths at which prefill stops for a checkpoint
  int last_checkpoint = 0;
  bool checkpoint_due = false;

  // Of the pictures that it is about to read, by their spans' first tokens.
  std::map<int, std::shared_ptr<const std::vector<float>>> embeddings;
  int64_t last_encoded = 0;  // how many pictures had been encoded after its latest

  int draws_in_flight = 0;  // uncollected steps that draw its tokens
  int last_output = 0;      // its output in the latest of them
  bool verifying = false;   // that step holds drafts
  bool held = false;        // its last row has run, and waits in its place on the device for a late mask

  std::vector<TokenId> drafts;  // for the next step
  Drafter* drafter = nullptr;   // that made the latest drafts
  NgramIndex ngrams;
  std::optional<HitRate> head_hits;
  int head_rows = 0;          // where the MTP head's cache ends
  bool head_has_gap = false;  // some rows never passed through the head

  const Request& request() const { return job->request; }
  int tenant() const { return request().tenant; }
  // Its tokens, also before it has a copy of its own.
  TokenSpan text() const { return tokens.empty() ? request().prompt : tokens; }
  PrefixKey key() const { return {text(), job->span_keys}; }
  int prompt_tokens() const { return length(request().prompt); }
  bool scoring() const { return next_score < prompt_tokens() - 1; }
  bool owes_scores() const {
    return request().score_prompt && choice == 0 && job->reported_scores < prompt_tokens() - 1;
  }
  bool lacks_mask() const { return masking && !masking->ready; }
  bool may_draft() const { return decoding() && !rechecked && !(masking && length(tokens) < masking->drafts_from); }
  int unread() const { return length(tokens) - memory.computed; }
  // Its next row is a single token of its reply, which may still be on its way.
  bool decoding() const {
    return draws_in_flight > 0 ? length(tokens) + 1 < end : unread() == 1 && length(tokens) > prompt_tokens();
  }
  bool prefilling() const { return draws_in_flight == 0 && unread() > 0 && !decoding(); }
};

using SequencePtr = std::shared_ptr<Sequence>;

inline bool arrived_earlier(const SequencePtr& a, const SequencePtr& b) { return a->arrival < b->arrival; }

}  // namespace lockstep
