#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

// A request's stop strings, prepared for matching. Immutable; copies share the tables, so each choice can hold one.
class StopStrings {
 public:
  // One string, with Knuth, Morris and Pratt's table.
  struct Pattern {
    // The length of the match after byte `c`, given its length before.
    size_t advance(size_t matched, char c) const;

    std::string text;
    std::vector<uint32_t> fallback;
  };

  StopStrings() = default;
  StopStrings(const std::vector<std::string>& texts);

  // Longest first: of two that end at the same byte, the longer begins first.
  std::span<const Pattern> patterns() const { return patterns_ ? *patterns_ : std::span<const Pattern>(); }

 private:
  std::shared_ptr<const std::vector<Pattern>> patterns_;
};

}  // namespace lockstep
