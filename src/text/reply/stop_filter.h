#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Passes text on up to the first stop string, holding back what may be the start of one.
class StopFilter {
 public:
  explicit StopFilter(std::vector<std::string> stop_strings);

  std::string push(std::string_view text);
  // Releases what is held back.
  std::string flush();
  const std::optional<std::string>& matched() const { return matched_; }

 private:
  // Knuth, Morris and Pratt's matcher.
  struct Matcher {
    size_t advance(size_t from, char c) const;

    std::string text;
    std::vector<size_t> fallback;
    size_t matched = 0;
  };

  std::vector<Matcher> matchers_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace lockstep
