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

int& NgramIndex::latest(TokenSpan tokens, int end, int gram) {
  uint64_t hash = gram;
  for (int index = end - gram; index < end; ++index) {
    hash = (hash + static_cast<uint32_t>(tokens[index])) * 0x9E3779B97F4A7C15U;
  }
  return ends_[(hash >> 32U) & (ends_.size() - 1)];
}

void NgramIndex::extend(TokenSpan tokens) {
  if (length(tokens) == size_) return;
  if (tokens.size() * kEntriesPerToken > ends_.size()) {
    ends_.assign(std::bit_ceil((tokens.size() + 256) * kEntriesPerToken), 0);
    size_ = 0;
  }
  if (size_ + 1 < length(tokens)) match_ = {};
  while (size_ + 1 < length(tokens)) {
    ++size_;
    for (const int gram : kGrams) {
      if (size_ >= gram) latest(tokens, size_, gram) = size_;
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
    const int end = std::exchange(latest(tokens, size_, gram), size_);
    const int shared = end < size_ ? common_suffix(tokens, end, size_) : 0;
    if (shared >= gram && shared > match_.length) match_ = {shared, end};
  }
}

}  // namespace lockstep
