// Scored prompts and the prefix cache: a prompt skips the rows whose scores are recorded, and waits for those that
// another is about to record.
#include <algorithm>
#include <cstring>

#include "engine/scheduler.h"

namespace lockstep {
namespace {

// Each pause costs the reader a step.
constexpr int kMostPauses = 12;
constexpr int kTokensWorthAPause = 32;

// A token's record is this and then its top logprobs.
struct StoredScore {
  float logprob = 0;
  int rank = 0;
};

void pack(const OutputToken& score, std::byte* record) {
  const StoredScore stored{.logprob = score.logprob, .rank = score.rank};
  std::memcpy(record, &stored, sizeof stored);
  std::ranges::copy(std::as_bytes(std::span(score.top)), record + sizeof stored);
}

OutputToken unpack(TokenId id, std::span<const std::byte> record) {
  StoredScore stored;
  std::memcpy(&stored, record.data(), sizeof stored);
  const std::span top = record.subspan(sizeof stored);
  OutputToken score{.id = id, .logprob = stored.logprob, .rank = stored.rank};
  score.top.resize(top.size() / sizeof(TokenLogprob));
  std::ranges::copy(top, std::as_writable_bytes(std::span(score.top)).begin());
  return score;
}

// Logits are too large to record.
bool takes_recorded_scores(const Sequence& sequence) {
  return sequence.scoring() && sequence.request().keep_logits_every == 0;
}

// Whether a running prompt has yet to compute or to report some of its first `rows` rows.
bool is_short_of(const Sequence& reader, int rows) {
  return reader.sampling && !reader.finished && std::min(reader.memory.computed, reader.job->reported_scores) < rows;
}

void ask_for_checkpoint(Sequence& reader, int at) {
  std::vector<int>& pauses = reader.pauses;
  if (at <= reader.memory.computed || at >= reader.prompt_tokens() - kMaxTentative) return;
  const auto next = std::ranges::upper_bound(pauses, at);
  const bool has_one = next != pauses.begin() && at - *std::prev(next) < kTokensWorthAPause;
  if (!has_one && length(pauses) < kMostPauses) pauses.insert(next, at);
}

}  // namespace

std::optional<RecordKind> Scheduler::score_records(const Sequence& sequence) const {
  const Request& request = sequence.request();
  if (!options_.prefix_cache || !request.score_prompt || sequence.choice != 0 || sequence.rechecked) return {};
  const size_t bytes = sizeof(StoredScore) + std::min(request.prompt_top(), vocabulary()) * sizeof(TokenLogprob);
  return RecordKind{*sequence.job->scope, request.keep_ranks ? RecordedOutput::kRankedScores : RecordedOutput::kScores,
                    static_cast<int>(bytes)};
}

int Scheduler::first_row_to_score(const Sequence& sequence) const {
  const std::optional<RecordKind> kind = takes_recorded_scores(sequence) ? score_records(sequence) : std::nullopt;
  if (!kind) return sequence.next_score;
  const int known = cache_->records().known(*kind, sequence.key().slice(0, sequence.prompt_tokens()));
  return std::max(sequence.next_score, known - 1);
}

void Scheduler::report_recorded_scores(Sequence& sequence) {
  const int from = sequence.next_score + 1;
  const int end = first_row_to_score(sequence) + 1;
  const std::optional<RecordKind> kind = score_records(sequence);
  if (!kind || end == from) return;
  const std::vector<std::byte> records = cache_->records().read(*kind, sequence.key(), from, end);
  Event event{.cached_tokens = sequence.job->cached_tokens};
  event.prompt_scores.reserve(end - from);
  for (std::span rest = records; !rest.empty(); rest = rest.subspan(kind->bytes)) {
    event.prompt_scores.push_back(unpack(sequence.tokens[from + length(event.prompt_scores)], rest.first(kind->bytes)));
    event.prompt_scores.back().weights = weights_;
  }
  sequence.next_score = sequence.job->reported_scores = end - 1;
  events_.emplace_back(sequence.job, std::move(event));
}

void Scheduler::record_scores(const Sequence& sequence, const std::vector<OutputToken>& scores) {
  const int earlier = std::exchange(sequence.job->reported_scores, sequence.job->reported_scores + length(scores));
  const std::optional<RecordKind> kind = scores.empty() ? std::nullopt : score_records(sequence);
  if (!kind) return;
  // The first token has no score, so its record is blank.
  const int blank = earlier == 0 ? 1 : 0;
  std::vector<std::byte> records((blank + scores.size()) * kind->bytes);
  for (size_t index = 0; index < scores.size(); ++index) pack(scores[index], &records[(blank + index) * kind->bytes]);
  cache_->records().write(*kind, sequence.key(), earlier + 1 - blank, records);
}

// Without this, the choices of one question would all be computed in the step that they arrive for.
bool Scheduler::follows_scored_prompt(const Sequence& follower) {
  AcceptedRequest& job = *follower.job;
  if (const SequencePtr reader = job.followed.lock(); reader && is_short_of(*reader, job.followed_rows)) return true;
  job.followed.reset();
  const std::optional<RecordKind> kind = takes_recorded_scores(follower) ? score_records(follower) : std::nullopt;
  if (!kind) return false;
  const int cached = find_prefix(follower).tokens;
  // The last shared token's row scores the first token that differs, so each prompt computes it.
  const int end = cached + kPageTokens + 1;
  if (end > follower.prompt_tokens()) return false;
  for (const SequencePtr& reader : running_) {
    // Comparing whole prompts takes as long as what they share, so it comes last.
    if (!reader->request().score_prompt || reader->prompt_tokens() < end ||
        common_prefix(reader->key().slice(cached, end), follower.key().slice(cached, end)) < end - cached ||
        score_records(*reader) != kind) {
      continue;
    }
    const int rows = common_prefix(reader->key().slice(0, reader->prompt_tokens()), follower.key()) - 1;
    if (rows < end - 1 || !is_short_of(*reader, rows)) continue;
    if (executor_.facts().has_slots) ask_for_checkpoint(*reader, rows);
    job.followed = reader;
    job.followed_rows = rows;
    return true;
  }
  return false;
}

}  // namespace lockstep
