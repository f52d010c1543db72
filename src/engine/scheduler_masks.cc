// Constrained replies: their masks are filled elsewhere while the layers run, and one that is late holds up nobody.
#include <algorithm>
#include <utility>

#include "engine/scheduler.h"

namespace lockstep {
namespace {

// Each draft needs a mask of its own, so drafts make a late reply later still.
constexpr int kTokensWithoutDrafts = 16;
// A reply that is alone holds up nobody by waiting, and keeps its drafts that way. A new request ends the wait.
constexpr double kLoneWaitSeconds = 0.05;

}  // namespace

// The constraint is made, and its first mask filled, while the prompt is read.
void Scheduler::begin_masking(const SequencePtr& sequence) {
  const Request& request = sequence->request();
  if (!request.make_constraint || sequence->masking || sequence->end == sequence->prompt_tokens()) return;
  sequence->masking = Masking{std::make_shared<MaskJob>(sequence->job->id, request, sequence->choice, vocabulary())};
  masks_due_.push_back(sequence);
}

// Called once the sequences have the drafts that they will get.
void Scheduler::post_masks() {
  MaskJobs jobs;
  for (const SequencePtr& sequence : std::exchange(masks_due_, {})) {
    if (sequence->finished) continue;
    const TokenSpan reply = TokenSpan(sequence->tokens).subspan(sequence->prompt_tokens());
    jobs.push_back(sequence->masking->job);
    jobs.back()->prepare(reply, sequence->drafts, sequence->masking->ending == FinishReason::kNone);
  }
  if (jobs.empty()) return;
  mask_runner_.post(std::move(jobs));
  take_masks(0);
}

void Scheduler::take_masks(double seconds) {
  for (const std::shared_ptr<MaskJob>& job : mask_runner_.take(seconds)) {
    const auto [first, last] = unfinished_.equal_range(job->request());
    const auto owner = std::find_if(
        first, last, [&](const auto& entry) { return entry.second->masking && entry.second->masking->job == job; });
    if (owner != last) apply_masks(SequencePtr(owner->second));
  }
}

void Scheduler::apply_masks(const SequencePtr& sequence) {
  Masking& masking = *sequence->masking;
  const MaskJob& job = *masking.job;
  Event event{.choice = sequence->choice, .cached_tokens = sequence->job->cached_tokens};
  if (masking.ending != FinishReason::kNone && job.accepted()) {
    event.tokens.push_back(std::move(masking.last_token));
    ++statistics_.generated_tokens;
  }
  if (!job.error().empty()) {
    event.finish = FinishReason::kError;
    event.error = job.error();
    event.is_usage_error = job.is_usage_error();
  } else {
    event.finish = job.finished() ? FinishReason::kStop : masking.ending;
  }
  masking.ready = event.finish == FinishReason::kNone;
  report(sequence, std::move(event));
}

// The constraint has the last word on how a reply ends. One that waits for it gives up its memory at once.
void Scheduler::consult_constraint(const SequencePtr& sequence, Event& event) {
  masks_due_.push_back(sequence);
  if (event.finish == FinishReason::kNone) return;
  sequence->masking->ending = std::exchange(event.finish, FinishReason::kNone);
  sequence->masking->last_token = std::move(event.tokens.back());
  event.tokens.pop_back();
  std::erase(running_, sequence);
  stop_running(*sequence);
}

bool Scheduler::can_resume_held() const {
  return std::ranges::any_of(running_, [](const SequencePtr& one) { return one->held && !one->lacks_mask(); });
}

// Asked when no step is in flight and none can be launched.
bool Scheduler::awaits_only_masks() const {
  return std::ranges::any_of(unfinished_, [](const auto& entry) { return entry.second->lacks_mask(); });
}

// A mask is late if it has not come when the layers end. Up to half of a decode step the engine waits for the masks, so
// that the outputs can be queued behind the layers. After that it waits for the layers.
void Scheduler::await_masks(const StepRecord& record) {
  const auto lacks_masks = [&] {
    return std::ranges::any_of(record.entries, [](const StepEntry& entry) {
      return entry.draws && !entry.sequence->finished && entry.sequence->lacks_mask();
    });
  };
  const double patience = options_.overlap_steps ? std::ranges::min(decode_seconds_) / 2 : 0;
  const double deadline = std::max(record.launched_at, collected_at_) + patience;
  for (double left = deadline - clock_(); left > 0 && lacks_masks(); left = deadline - clock_()) take_masks(left);
  if (!lacks_masks()) return;
  collect_layers();
  // A request that has just ended is still waiting to be told.
  const auto is_its_own = [&](const auto& event) { return event.first == unfinished_.begin()->second->job; };
  const bool is_alone = unfinished_.size() == 1 && std::ranges::all_of(events_, is_its_own);
  take_masks(is_alone ? kLoneWaitSeconds : 0);
}

void Scheduler::launch_outputs() {
  StepRecord& record = in_flight_.back();
  record.outputs_due = false;
  await_masks(record);
  for (const StepEntry& entry : record.entries) {
    Sequence& sequence = *entry.sequence;
    if (!entry.draws || sequence.finished || !sequence.lacks_mask()) continue;
    sequence.masking->job->hurry();
    sequence.masking->drafts_from = length(sequence.tokens) + kTokensWithoutDrafts;
    ++statistics_.late_masks;
  }
  builder_.drop_rows();
  for (const SequencePtr& sequence : running_) {
    if (sequence->held && !sequence->lacks_mask()) builder_.add_held(sequence, record);
  }
  builder_.add_outputs(record);
  if (builder_.step().outputs.empty() && builder_.step().holds.empty()) return;
  executor_.launch(Program::kTrunkOutputs, builder_.step());
  record.outputs_outstanding = true;
  ++statistics_.steps_sampled_apart;
}

}  // namespace lockstep
