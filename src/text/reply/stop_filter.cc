#include "text/reply/stop_filter.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"

namespace lockstep {

size_t StopFilter::Matcher::advance(size_t from, char c) const {
  while (from > 0 && text[from] != c) from = fallback[from - 1];
  return text[from] == c ? from + 1 : 0;
}

StopFilter::StopFilter(std::vector<std::string> stop_strings) {
  // Of two that end at the same byte, the longer begins first.
  std::stable_sort(stop_strings.begin(), stop_strings.end(), [](auto& a, auto& b) { return a.size() > b.size(); });
  for (const std::string& stop : stop_strings) {
    if (stop.empty()) continue;
    Matcher matcher{repair_utf8(stop), {0}};
    for (size_t i = 1; i < matcher.text.size(); ++i) {
      matcher.fallback.push_back(matcher.advance(matcher.fallback.back(), matcher.text[i]));
    }
    matchers_.push_back(std::move(matcher));
  }
}

std::string StopFilter::push(std::string_view text) {
  if (matched_ || text.empty()) return {};
  size_t undecided = 0;
  for (const char c : text) {
    held_ += c;
    undecided = 0;
    for (Matcher& matcher : matchers_) {
      matcher.matched = matcher.advance(matcher.matched, c);
      undecided = std::max(undecided, matcher.matched);
      if (matcher.matched < matcher.text.size()) continue;
      matched_ = matcher.text;
      held_.resize(held_.size() - matcher.matched);
      return flush();
    }
  }
  std::string released = held_.substr(0, held_.size() - undecided);
  held_.erase(0, released.size());
  return released;
}

std::string StopFilter::flush() {
  for (Matcher& matcher : matchers_) matcher.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace lockstep
