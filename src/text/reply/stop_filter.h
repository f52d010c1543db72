#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/stop_strings.h"

namespace lockstep {

// Passes text on up to the first stop string, holding back what may be the start of one. Each push returns the text
// that it releases.
class StopFilter {
 public:
  explicit StopFilter(StopStrings stops);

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
  std::vector<Match> matches_;  // One for each pattern.
  size_t released_ = 0;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace lockstep
