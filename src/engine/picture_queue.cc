#include "engine/picture_queue.h"

#include <algorithm>
#include <limits>

namespace lockstep {
namespace {

// The first span that is not yet computed and lacks its embeddings.
const EmbeddedSpan* missing_span(const Sequence& sequence) {
  const std::vector<EmbeddedSpan>& spans = sequence.request().spans;
  const auto is_computed = [&](const EmbeddedSpan& span) { return span.first + span.rows <= sequence.memory.computed; };
  const auto found = std::find_if(std::ranges::partition_point(spans, is_computed), spans.end(), [&](const auto& span) {
    return span.picture && !sequence.embeddings.contains(span.first);
  });
  return found == spans.end() ? nullptr : &*found;
}

std::pair<std::string, std::string> key_of(const Sequence& sequence, const EmbeddedSpan& span) {
  return {sequence.request().cache_salt, span.hash};
}

int64_t bytes_of(const std::vector<float>& values) { return std::ssize(values) * int64_t{sizeof(float)}; }

}  // namespace

int PictureQueue::readable_end(const Sequence& sequence) {
  const EmbeddedSpan* span = missing_span(sequence);
  return span == nullptr ? std::numeric_limits<int>::max() : std::max(span->first, sequence.memory.computed);
}

const EmbeddedSpan* PictureQueue::due_span(const Sequence& sequence) const {
  // What the disk is bringing back may cover it.
  const EmbeddedSpan* span = sequence.restoration ? nullptr : missing_span(sequence);
  return span != nullptr && span->first < sequence.memory.computed + reach_ ? span : nullptr;
}

bool PictureQueue::has_work(const std::vector<SequencePtr>& running) const {
  return encoder_ != nullptr &&
         std::ranges::any_of(running, [&](const auto& one) { return due_span(*one) != nullptr; });
}

void PictureQueue::take_cached(Sequence& sequence) {
  while (const EmbeddedSpan* span = due_span(sequence)) {
    const auto place = places_.find(key_of(sequence, *span));
    if (place == places_.end()) return;
    cached_.splice(cached_.end(), cached_, place->second);
    sequence.embeddings[span->first] = place->second->second;
  }
}

// The picture in hand stays for as long as any sequence waits for it.
void PictureQueue::choose_job(const std::vector<SequencePtr>& running) {
  const Sequence* next = nullptr;
  for (const SequencePtr& sequence : running) {
    const EmbeddedSpan* span = due_span(*sequence);
    if (span == nullptr) continue;
    if (job_ && job_->key == key_of(*sequence, *span)) return;
    if (next == nullptr || sequence->last_encoded < next->last_encoded) next = sequence.get();
  }
  job_.reset();
  if (next != nullptr) job_ = {key_of(*next, *due_span(*next)), due_span(*next)->picture};
}

void PictureQueue::finish_job(const std::vector<SequencePtr>& running) {
  const Key key = std::move(job_->key);
  const auto embeddings = std::make_shared<const std::vector<float>>(std::move(job_->encoding.embeddings));
  job_.reset();
  ++encoded_;
  for (const SequencePtr& sequence : running) {
    const EmbeddedSpan* span = due_span(*sequence);
    if (span == nullptr || key_of(*sequence, *span) != key) continue;
    sequence->embeddings[span->first] = embeddings;
    sequence->last_encoded = encoded_;
  }
  places_[key] = cached_.emplace(cached_.end(), key, embeddings);
  for (cached_bytes_ += bytes_of(*embeddings); cached_bytes_ > cache_bytes_; cached_.pop_front()) {
    cached_bytes_ -= bytes_of(*cached_.front().second);
    places_.erase(cached_.front().first);
  }
}

void PictureQueue::work(const std::vector<SequencePtr>& running, double rows) {
  while (encoder_ != nullptr) {
    for (const SequencePtr& sequence : running) take_cached(*sequence);
    choose_job(running);
    if (!job_ || rows <= 0) return;
    rows -= encoder_->encode(*job_->picture, rows, job_->encoding);
    if (!job_->encoding.is_done) return;
    finish_job(running);
  }
}

void PictureQueue::forget() {
  job_.reset();
  cached_.clear();
  places_.clear();
  cached_bytes_ = 0;
}

}  // namespace lockstep
