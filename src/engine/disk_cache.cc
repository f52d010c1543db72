#include "engine/disk_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/sha256.h"

namespace lockstep {
namespace {

// What may be copied between two steps: a millisecond or two on the bus.
constexpr int64_t kBytesBetweenSteps = int64_t{16} << 20;
constexpr int64_t kMostUnwrittenBytes = int64_t{256} << 20;
constexpr size_t kMostUnsaved = 256;
constexpr int kPagesReadAhead = 16;
constexpr size_t kNameDigits = 40;
// The ranks of one sequence's entries fall with their depth, so that a prefix outlasts what follows it.
constexpr CacheFolder::Rank kRanksOfASequence = 1'000'000;

std::string digest(const std::string& text) { return sha256_hex(text).substr(0, kNameDigits); }

std::string digest(const std::string& before, const PrefixKey& key) {
  std::string text = fmt::format("{} {}", before, fmt::join(key.tokens, ","));
  for (const SpanKey& span : key.spans) {
    text += fmt::format(" {},{},{}:{}", span.first, span.rows, span.hash.size(), span.hash);
  }
  return digest(text);
}

int64_t ending_bytes(const ExecutorFacts& facts, int tokens) {
  return facts.slot_bytes + (tokens % kPageTokens == 0 ? 0 : facts.page_bytes);
}

Executor& with_layout(Executor& executor) {
  if (executor.facts().cache_layout.empty()) fail<UsageError>("this device cannot keep its prefix cache in a folder");
  return executor;
}

}  // namespace

EntryNames::EntryNames(const std::string& root, const PrefixKey& key) : chain_{digest(root)} {
  for (int end = kPageTokens; end <= length(key); end += kPageTokens) {
    chain_.push_back(digest(chain_.back(), key.slice(end - kPageTokens, end)));
  }
}

std::string EntryNames::ending(const PrefixKey& key, int tokens) const {
  const int pages = tokens / kPageTokens;
  return endings_after(pages) + digest(chain_[pages], key.slice(pages * kPageTokens, tokens));
}

// The pages that are read ahead, and then an ending.
ReadBuffers::ReadBuffers(Executor& executor)
    : bytes_((kPagesReadAhead + 1) * executor.facts().page_bytes + executor.facts().slot_bytes) {
  shared_->memory = executor.staging_memory(bytes_);
}

EntryBytes ReadBuffers::take() {
  if (!shared_->memory || shared_->is_taken.exchange(true)) return EntryBytes(bytes_);
  const auto give_back = [shared = shared_](uint8_t* /*memory*/) { shared->is_taken = false; };
  return {std::shared_ptr<uint8_t>(shared_->memory.get(), give_back), bytes_};
}

Restoration::Restoration(Executor& executor, CacheFolder& folder, ReadBuffers& buffers, Plan plan)
    : executor_(executor), folder_(folder), buffers_(buffers), plan_(std::move(plan)) {}

// Not before its turn, so that only one sequence holds buffers.
void Restoration::begin_reading() {
  const ExecutorFacts& facts = executor_.facts();
  const EntryBytes memory = buffers_.take();
  if (!plan_.ending.empty()) {
    ending_ =
        folder_.read(plan_.ending, {memory, kPagesReadAhead * facts.page_bytes, ending_bytes(facts, plan_.tokens)});
  }
  for (; asked_ < std::min(kPagesReadAhead, length(plan_.pages)); ++asked_) {
    pages_.push_back(folder_.read(plan_.pages[asked_], {memory, asked_ * facts.page_bytes, facts.page_bytes}));
  }
}

bool Restoration::advance(Holding& holding, std::chrono::milliseconds patience) {
  const ExecutorFacts& facts = executor_.facts();
  if (asked_ == 0 && !ending_.valid()) begin_reading();
  const auto is_read = [&](const Read& read) { return read.wait_for(patience) == std::future_status::ready; };
  const auto end_at_full_pages = [&] {
    if (facts.has_slots) return true;
    holding.committed = holding.computed = std::max(holding.computed, (plan_.first_page + copied_) * kPageTokens);
    return true;
  };
  for (int64_t bytes = 0; !pages_.empty(); bytes += facts.page_bytes) {
    if (bytes >= kBytesBetweenSteps || !is_read(pages_.front())) return false;
    std::optional<EntryBytes> page = pages_.front().get();
    pages_.pop_front();
    if (!page) return end_at_full_pages();
    executor_.write_cache(CacheUnit::kPage, holding.pages[plan_.first_page + copied_++], page->span());
    if (asked_ < length(plan_.pages)) pages_.push_back(folder_.read(plan_.pages[asked_++], std::move(*page)));
  }
  if (!ending_.valid()) return end_at_full_pages();
  if (!is_read(ending_)) return false;
  const std::optional<EntryBytes> ending = ending_.get();
  if (!ending) return end_at_full_pages();
  if (facts.has_slots) executor_.write_cache(CacheUnit::kSlot, holding.slot, ending->span().first(facts.slot_bytes));
  if (const auto open_page = ending->span().subspan(facts.slot_bytes); !open_page.empty()) {
    executor_.write_cache(CacheUnit::kPage, holding.pages[plan_.tokens / kPageTokens], open_page);
  }
  holding.committed = holding.computed = plan_.tokens;
  return true;
}

DiskCache::DiskCache(Executor& executor, const std::string& folder, int64_t limit)
    : executor_(with_layout(executor)), folder_(folder, limit) {}

EntryNames DiskCache::names_of(const std::string& fingerprint, const CacheScope& scope, const PrefixKey& key) const {
  const ExecutorFacts& facts = executor_.facts();
  return {fmt::format("{} {} {} {} {} {}", fingerprint, facts.cache_layout, facts.page_bytes, facts.slot_bytes,
                      scope.adapter ? std::to_string(*scope.adapter) : "base", scope.salt),
          key};
}

std::unique_ptr<Restoration> DiskCache::find(const std::string& fingerprint, const CacheScope& scope,
                                             const PrefixKey& key, int cached, int limit) {
  const int shortest = cached + kShortestWorthOffloading;
  if (limit < shortest) return nullptr;
  const ExecutorFacts& facts = executor_.facts();
  const EntryNames names = names_of(fingerprint, scope, key);
  Restoration::Plan plan{.first_page = cached / kPageTokens};
  int pages = plan.first_page;
  while (pages < limit / kPageTokens && (!facts.has_pages || folder_.holds(names.page(pages)))) ++pages;

  for (; plan.tokens == 0 && pages >= shortest / kPageTokens; --pages) {
    const int start = pages * kPageTokens;
    if (!facts.has_slots) plan.tokens = start;
    if (!folder_.holds_any(names.endings_after(pages))) continue;
    for (int tokens = std::min(start + kPageTokens - 1, limit); tokens >= start && plan.ending.empty(); --tokens) {
      if (std::string name = names.ending(key, tokens); folder_.holds(name)) {
        plan.ending = std::move(name);
        plan.tokens = tokens;
      }
    }
  }
  if (plan.tokens < shortest) return nullptr;
  for (int page = plan.first_page; facts.has_pages && page < plan.tokens / kPageTokens; ++page) {
    plan.pages.push_back(names.page(page));
  }
  return std::make_unique<Restoration>(executor_, folder_, buffers_, std::move(plan));
}

void DiskCache::note_finished(const std::string& fingerprint, const CacheScope& scope, const PrefixKey& key) {
  if (length(key) < kShortestWorthOffloading) return;
  if (unsaved_.size() == kMostUnsaved) unsaved_.pop_front();
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  latest_rank_ = std::max<CacheFolder::Rank>(now.count(), latest_rank_ + kRanksOfASequence);
  unsaved_.push_back({scope, StoredKey(key), names_of(fingerprint, scope, key), latest_rank_});
}

void DiskCache::save_some(const PrefixCache& cache) {
  int64_t bytes = 0;
  const auto may_go_on = [&] { return bytes < kBytesBetweenSteps && folder_.unwritten_bytes() < kMostUnwrittenBytes; };
  while (has_unsaved() && may_go_on()) {
    Unsaved& sequence = unsaved_.front();
    const PrefixKey key = sequence.key.view();
    const PageTree::Match match = cache.find(sequence.scope, key, 0).pages;
    const int last_page = match.nodes.empty() ? -1 : match.tokens / kPageTokens;
    for (; sequence.next_page <= last_page && may_go_on(); ++sequence.next_page) {
      const PrefixKey rest = key.slice(sequence.next_page * kPageTokens, match.tokens);
      for (const Checkpoint* checkpoint : match.nodes[sequence.next_page]->checkpoints) {
        if (rest.start + common_prefix(checkpoint->tail.view(), rest) < checkpoint->committed) continue;
        bytes += save_ending(sequence, match, checkpoint->committed, checkpoint->slot);
      }
      if (sequence.next_page < last_page) {
        bytes += save_page(sequence, match);
      } else if (!executor_.facts().has_slots) {
        bytes += save_ending(sequence, match, match.tokens, 0);
      }
    }
    if (sequence.next_page > last_page) unsaved_.pop_front();
  }
}

int64_t DiskCache::save_page(const Unsaved& sequence, const PageTree::Match& match) {
  const int64_t size = executor_.facts().page_bytes;
  const std::string& name = sequence.names.page(sequence.next_page);
  const CacheFolder::Rank rank = sequence.rank - sequence.next_page;
  if (size == 0 || folder_.renew(name, rank)) return 0;
  EntryBytes bytes(size);
  executor_.read_cache(CacheUnit::kPage, match.nodes[sequence.next_page + 1]->page, bytes.span());
  folder_.write(name, rank, std::move(bytes));
  return size;
}

int64_t DiskCache::save_ending(const Unsaved& sequence, const PageTree::Match& match, int tokens, int slot) {
  const ExecutorFacts& facts = executor_.facts();
  const int64_t size = ending_bytes(facts, tokens);
  const std::string name = sequence.names.ending(sequence.key.view(), tokens);
  const CacheFolder::Rank rank = sequence.rank - sequence.next_page;
  if (size == 0 || tokens < kShortestWorthOffloading || folder_.renew(name, rank)) return 0;
  EntryBytes bytes(size);
  if (facts.has_slots) executor_.read_cache(CacheUnit::kSlot, slot, bytes.span().first(facts.slot_bytes));
  if (const auto open_page = bytes.span().subspan(facts.slot_bytes); !open_page.empty()) {
    executor_.read_cache(CacheUnit::kPage, match.nodes[sequence.next_page + 1]->page, open_page);
  }
  folder_.write(name, rank, std::move(bytes));
  return size;
}

}  // namespace lockstep
