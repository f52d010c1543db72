#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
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

// Passes text on up to the first stop string, holding back what may be the start of one. Each push returns the text
// that it releases.
class StopFilter {
 public:
  explicit StopFilter(StopStrings stops);

  // From now on a stop string in text counts only if `allows` the length of the text before it.
  void stop_only_where(std::function<bool(size_t)> allows) { allows_ = std::move(allows); }
  // While it is paused, a stop string that ends is text like any other.
  void pause(bool paused) { paused_ = paused; }

  std::string push(std::string_view text);
  // A control token is never passed on, and only the stop strings that hold its whole text see it.
  bool sees_control(std::string_view token) const;
  std::string push_control(std::string_view token);
  // A marker of the reply's format, such as </think>, matches a stop string that is that marker and no more.
  std::string push_marker(std::string_view marker);
  // Releases what is held back.
  std::string flush();
  const std::optional<std::string>& matched() const { return matched_; }

 private:
  struct Control {
    size_t position;  // How much text came before it.
    size_t size;
  };
  // How far one stop string has matched.
  struct Match {
    size_t size = 0;
    std::vector<Control> controls;  // The control tokens among those bytes, in order.
  };

  // Where the match begins in the text. Forgets the control tokens before that.
  size_t start_of(Match& match) const;
  std::string stop_at(size_t index);
  std::string release_decided();

  StopStrings stops_;
  std::function<bool(size_t)> allows_;
  std::vector<Match> matches_;  // One for each pattern.
  bool paused_ = false;
  size_t released_ = 0;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace lockstep
