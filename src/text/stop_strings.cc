#include "text/stop_strings.h"

#include <algorithm>
#include <utility>

#include "base/utf8.h"

namespace lockstep {

size_t StopStrings::Pattern::advance(size_t matched, char c) const {
  while (matched > 0 && text[matched] != c) matched = fallback[matched - 1];
  return text[matched] == c ? matched + 1 : 0;
}

StopStrings::StopStrings(const std::vector<std::string>& texts) {
  std::vector<Pattern> patterns;
  for (const std::string& text : texts) {
    if (text.empty()) continue;
    Pattern pattern{repair_utf8(text), {0}};
    for (size_t i = 1; i < pattern.text.size(); ++i) {
      pattern.fallback.push_back(static_cast<uint32_t>(pattern.advance(pattern.fallback.back(), pattern.text[i])));
    }
    patterns.push_back(std::move(pattern));
  }
  std::stable_sort(patterns.begin(), patterns.end(), [](auto& a, auto& b) { return a.text.size() > b.text.size(); });
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

}  // namespace lockstep
