#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/token_span.h"

namespace lockstep {

// The part of the prefix cache's key that holds for a whole sequence. Each scope has a tree of its own.
struct CacheScope {
  std::string salt;
  int64_t weights_version = 0;
  std::optional<uint64_t> adapter;  // the hash of its content

  auto operator<=>(const CacheScope&) const = default;
};

// Stands for an embedded span, whose placeholder tokens say nothing of its content.
struct SpanKey {
  int first = 0;  // in the sequence
  int rows = 0;
  std::string hash;

  auto operator<=>(const SpanKey&) const = default;
};

// The other part: consecutive tokens of a sequence, and the spans that begin among them. A span that began earlier
// needs no mention, because keys are compared only where all that came before them is equal.
struct PrefixKey {
  TokenSpan tokens;
  std::span<const SpanKey> spans;
  int start = 0;  // of `tokens` in the sequence

  int size() const { return length(tokens); }
  PrefixKey slice(int from, int end) const;
};

// Both take keys with the same start. The order is lexicographic, row by row.
int common_prefix(const PrefixKey& a, const PrefixKey& b);
bool operator<(const PrefixKey& a, const PrefixKey& b);

// A copy that outlives its sequence.
class StoredKey {
 public:
  StoredKey() = default;
  explicit StoredKey(const PrefixKey& key)
      : tokens_(key.tokens.begin(), key.tokens.end()), spans_(key.spans.begin(), key.spans.end()), start_(key.start) {}

  PrefixKey view() const { return {tokens_, spans_, start_}; }
  int size() const { return length(tokens_); }

 private:
  std::vector<TokenId> tokens_;
  std::vector<SpanKey> spans_;
  int start_ = 0;
};

}  // namespace lockstep
