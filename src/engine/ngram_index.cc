#include "engine/ngram_index.h"

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

namespace lockstep {
namespace {

constexpr std::array kGrams{2, 4};
constexpr int kLongestMeasured = 32;
constexpr size_t kEntriesPerToken = 4;

int common_suffix(TokenSpan tokens, int a, int b) {
  int shared = 0;
  while (shared < std::min({a, b, kLongestMeasured}) && tokens[a - 1 - shared] == tokens[b - 1 - shared]) ++shared;
  return shared;
}

}  // namespace

NgramIndex::NgramIndex(std::shared_ptr<const NgramIndex> start)
    : start_(std::move(start)), size_(start_->size_), match_(start_->match_) {}

size_t NgramIndex::bucket(TokenSpan tokens, int end, int gram) const {
  uint64_t hash = gram;
  for (int index = end - gram; index < end; ++index) {
    hash = (hash + static_cast<uint32_t>(tokens[index])) * 0x9E3779B97F4A7C15U;
  }
  return (hash >> 32U) & (ends_.size() - 1);
}

void NgramIndex::extend(TokenSpan tokens) {
  if (length(tokens) == size_) return;
  const int inherited = start_ ? start_->size_ : 0;
  if (const size_t own = tokens.size() - inherited; own * kEntriesPerToken > ends_.size()) {
    ends_.assign(std::bit_ceil((own + 256) * kEntriesPerToken), 0);
    size_ = inherited;
  }
  if (size_ + 1 < length(tokens)) match_ = {};
  while (size_ + 1 < length(tokens)) {
    ++size_;
    for (const int gram : kGrams) {
      if (size_ >= gram) ends_[bucket(tokens, size_, gram)] = size_;
    }
  }
  append(tokens);
}

void NgramIndex::append(TokenSpan tokens) {
  // An occurrence that keeps agreeing is followed, since the latest one of a short n-gram may be a worse guide.
  const bool continues = match_.length > 0 && tokens[match_.next] == tokens[size_];
  match_ = continues ? Match{std::min(match_.length + 1, kLongestMeasured), match_.next + 1} : Match{};
  ++size_;
  for (const int gram : kGrams) {
    if (size_ < gram) continue;
    const int latest = std::exchange(ends_[bucket(tokens, size_, gram)], size_);
    for (const int end : {latest, start_ ? start_->ends_[start_->bucket(tokens, size_, gram)] : 0}) {
      const int shared = end < size_ ? common_suffix(tokens, end, size_) : 0;
      if (shared >= gram && shared > match_.length) match_ = {shared, end};
    }
  }
}

}  // namespace lockstep
