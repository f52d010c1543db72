#include "engine/cache_key.h"

#include <algorithm>

namespace lockstep {

PrefixKey PrefixKey::slice(int from, int end) const {
  const auto first_span_from = [&](int row) {
    return std::ranges::lower_bound(spans, start + row, {}, &SpanKey::first);
  };
  return {tokens.subspan(from, end - from), {first_span_from(from), first_span_from(end)}, start + from};
}

int common_prefix(const PrefixKey& a, const PrefixKey& b) {
  int shared = common_prefix(a.tokens, b.tokens);
  const auto [of_a, of_b] = std::ranges::mismatch(a.spans, b.spans);
  if (of_a != a.spans.end()) shared = std::min(shared, of_a->first - a.start);
  if (of_b != b.spans.end()) shared = std::min(shared, of_b->first - b.start);
  return shared;
}

bool operator<(const PrefixKey& a, const PrefixKey& b) {
  const int row = common_prefix(a, b);
  if (row == a.size() || row == b.size()) return a.size() < b.size();
  if (a.tokens[row] != b.tokens[row]) return a.tokens[row] < b.tokens[row];
  return std::ranges::lexicographical_compare(a.slice(row, row + 1).spans, b.slice(row, row + 1).spans);
}

}  // namespace lockstep
