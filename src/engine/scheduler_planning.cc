// What goes into each step: continuous batching of the running replies first, then chunks of prompts.
#include <algorithm>
#include <numeric>

#include "engine/scheduler.h"

namespace lockstep {
namespace {

// A step that keeps logits returns them for all its outputs.
constexpr int kMostKeptLogits = 1 << 26;
// What one prompt adds to a step that replies wait for.
constexpr int kChunkRows = 1024;
// GEMMs take rows in tiles, and a tile that is nearly empty costs as much as a full one.
constexpr int kTileRows = 256;

}  // namespace

// Where a sequence goes on after drafts is known only once they have been checked. The image encoder needs the device
// to itself.
bool Scheduler::may_overlap() {
  const auto is_verifying = [](const SequencePtr& sequence) {
    return sequence->draws_in_flight > 0 && sequence->decoding() && sequence->verifying;
  };
  return options_.overlap_steps && std::none_of(running_.begin(), running_.end(), is_verifying) &&
         !speculator_.wants_results(running_) && !pictures_.has_work(running_);
}

bool Scheduler::launch_step() {
  if (collected_) {
    const bool prompts_wait = !waiting_.empty() || collected_->prefill_rows > 0;
    speculator_.propose(*collected_, running_, *cache_, (step_rows_ - length(running_)) / (prompts_wait ? 2 : 1));
    collected_.reset();
  }
  cache_->set_time(clock_());
  if (disk_) restore();
  for (const SequencePtr& sequence : running_) share_progress(*sequence);
  if (!reserve_decode_pages()) return false;

  int decode_rows = 0;
  for (const SequencePtr& sequence : running_) decode_rows += sequence->decoding() ? 1 + length(sequence->drafts) : 0;
  const uint64_t before_admission = ticks_;
  if (!admit_waiting(rows_for_prefill(decode_rows))) return false;

  post_masks();
  pictures_.work(running_, in_flight_.empty() ? std::max(rows_for_prefill(decode_rows), 1) : 0);
  builder_.clear();
  const SequencePtr crowded_out = std::exchange(crowded_out_, {}).lock();
  if (crowded_out && crowded_out->sampling && crowded_out->prefilling()) add_chunk(crowded_out, 1);
  if (builder_.rows() == 0) {
    for (const SequencePtr& sequence : running_) {
      if (sequence->decoding() && sequence->admitted_at <= before_admission) builder_.add_decode(sequence);
    }
    add_prefills(rows_for_prefill(builder_.rows()));
  }
  StepRecord& record = builder_.record();
  record.outputs_due |= can_resume_held();
  if (builder_.rows() == 0 && !record.outputs_due) return false;

  ++statistics_.steps;
  statistics_.overlapped_steps += length(in_flight_);
  statistics_.mixed_steps += record.decoding > 0 && record.prefill_rows > 0 ? 1 : 0;
  statistics_.computed_tokens += builder_.rows();
  statistics_.most_sequences_in_step = std::max(statistics_.most_sequences_in_step, length(record.entries));
  statistics_.most_adapters_running = std::max(statistics_.most_adapters_running, adapter_slots_.held_slots());
  statistics_.most_rows_in_step = std::max(statistics_.most_rows_in_step, builder_.rows());
  for (const StepEntry& entry : record.entries) {
    statistics_.longest_draft = std::max(statistics_.longest_draft, length(entry.drafts));
  }
  launch(std::move(record));
  return true;
}

// The layers take the tokens of the step in front from the device. Masks and bans need them on the host, so a step
// that has any launches its layers alone, collects the step in front, and leaves its outputs to launch_outputs.
void Scheduler::launch(StepRecord record) {
  const bool apart = record.outputs_due;
  if (!apart) builder_.add_outputs(record);
  collect_layers();
  record.launched_at = clock_();
  if (builder_.rows() > 0) {
    executor_.launch(apart ? Program::kTrunkLayers : Program::kTrunk, builder_.step());
    (apart ? record.layers_outstanding : record.outputs_outstanding) = true;
  }
  in_flight_.push_back(std::move(record));
  if (apart && in_flight_.size() > 1) collect_step();
}

void Scheduler::share_progress(Sequence& sequence) {
  Holding& memory = sequence.memory;
  cache_->share_full_pages(memory, sequence.key());
  const bool others_may_start = sequence.job->prompt_reader == &sequence &&
                                memory.computed >= sequence.prompt_tokens() && !sequence.owes_scores();
  if (others_may_start) sequence.job->prompt_reader = nullptr;
  // A checkpoint is of no use without the page that it lies in.
  if (others_may_start || sequence.checkpoint_due) cache_->share_open_page(memory, sequence.key());
  if (sequence.checkpoint_due || memory.computed - sequence.last_checkpoint >= options_.checkpoint_interval) {
    cache_->share_state(memory, sequence.key());
    sequence.last_checkpoint = memory.computed;
    sequence.checkpoint_due = false;
  }
}

// False if a sequence must be preempted but a step is in flight. Any sequence fits by itself.
bool Scheduler::reserve_decode_pages() {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (!sequence.decoding() || cache_->grow(sequence.memory, sequence.memory.computed + 1)) {
      ++index;
    } else if (in_flight_.empty()) {
      preempt(shares().victim_for_growth());
      index = 0;
    } else {
      return false;
    }
  }
  return true;
}

// Chunked prefill: beside running replies a prompt takes a small chunk, which bounds the time between their tokens.
// Where steps can be large, each further prompt adds a chunk: a backlog holds up more people than a slow step does.
int Scheduler::rows_for_prefill(int decode_rows) const {
  if (decode_rows == 0) return step_rows_;
  const int room = step_rows_ - decode_rows;
  if (step_rows_ <= 2 * kChunkRows) return std::min(room, std::max(step_rows_ / 2, kPageTokens));
  const int64_t prompts = waiting_requests_.total() + std::ranges::count_if(running_, &Sequence::prefilling);
  return static_cast<int>(std::min<int64_t>(room, kChunkRows * std::max<int64_t>(prompts, 1)));
}

void Scheduler::add_prefills(int rows) {
  std::map<int, std::vector<SequencePtr>> prompts;
  for (const SequencePtr& sequence : running_) {
    if (sequence->restoration) continue;
    // A resumed sequence may have a single token left, which then counts as its prompt.
    if (sequence->draws_in_flight == 0 && sequence->unread() > 0) prompts[sequence->tenant()].push_back(sequence);
  }
  std::vector<int64_t> demands;
  for (const auto& [tenant, sequences] : prompts) {
    demands.push_back(0);
    for (const SequencePtr& sequence : sequences) demands.back() += sequence->unread();
  }
  const bool fills_step = std::reduce(demands.begin(), demands.end()) > rows;
  if (fills_step && rows >= kChunkRows) rows -= (builder_.rows() + rows) % kTileRows;
  const std::vector<int> shares = divide_fairly(rows, demands);
  // Rows that nobody needs, or that a pause for a checkpoint leaves, go to the next tenant.
  int spare = rows - std::reduce(shares.begin(), shares.end());
  auto share = shares.begin();
  for (const auto& [tenant, sequences] : prompts) spare = add_prompts(sequences, *share++ + spare);
}

// Prompts go in order of arrival, except that those which end within half the rows overtake a long one. Returns the
// rows that are left.
int Scheduler::add_prompts(const std::vector<SequencePtr>& prompts, int rows) {
  std::vector<SequencePtr> longer;
  int overtaking_rows = rows / 2;
  for (const SequencePtr& sequence : prompts) {
    if (sequence->unread() > overtaking_rows) {
      longer.push_back(sequence);
      continue;
    }
    const int added = add_chunk(sequence, rows);
    overtaking_rows -= added;
    rows -= added;
  }
  for (const SequencePtr& sequence : longer) {
    if (rows > 0) rows -= add_chunk(sequence, rows);
  }
  return rows;
}

// A chunk that would end inside a two-way span stops before it. One that starts there takes all the rest of it, beyond
// its share of the step; if the other rows leave no room for that, it gets the next step to itself.
int Scheduler::fit_to_two_way_spans(const SequencePtr& sequence, int rows) {
  const int from = sequence->memory.computed;
  const std::vector<EmbeddedSpan>& spans = sequence->request().spans;
  const auto cut =
      std::ranges::partition_point(spans, [&](const auto& span) { return span.first + span.rows <= from + rows; });
  if (rows == 0 || cut == spans.end() || !cut->two_way || cut->first >= from + rows) return rows;
  if (cut->first > from) return cut->first - from;
  const int whole = cut->first + cut->rows - from;
  if (builder_.rows() + whole <= executor_.facts().max_step_rows) return whole;
  if (crowded_out_.expired()) crowded_out_ = sequence;
  return 0;
}

int Scheduler::add_chunk(const SequencePtr& sequence, int most_rows) {
  const int from = sequence->memory.computed;
  int rows = std::min({most_rows, sequence->unread(), PictureQueue::readable_end(*sequence) - from});
  if (sequence->request().score_prompt && sequence->request().keep_logits_every > 0) {
    rows = std::min(rows, std::max(1, kMostKeptLogits / executor_.facts().vocabulary));
  }
  const auto pause = std::upper_bound(sequence->pauses.begin(), sequence->pauses.end(), from);
  const bool pauses = pause != sequence->pauses.end() && *pause <= from + rows;
  if (pauses) rows = *pause - from;
  rows = fit_to_two_way_spans(sequence, rows);
  if (rows == 0) return 0;

  // Tentative rows let one checkpoint serve the prompt's last few lengths: that of the same prompt sent again, and
  // that of the next turn, whose template drops the opening of the reply.
  const int to_prompt_end = sequence->prompt_tokens() - (from + rows);
  const bool near_prompt_end =
      to_prompt_end >= 0 && to_prompt_end <= kMaxTentative && from + rows > sequence->last_checkpoint + 1;
  sequence->checkpoint_due = executor_.facts().has_slots && sequence->job->scope && (pauses || near_prompt_end);
  builder_.add_prefill(sequence, rows, sequence->checkpoint_due ? std::min(kMaxTentative, rows - 1) : 0);
  return rows;
}

}  // namespace lockstep
