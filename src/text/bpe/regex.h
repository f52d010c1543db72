#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// A pattern in Oniguruma's dialect, which tokenizer files use, run by PCRE2.
class Regex {
 public:
  struct Match {
    size_t begin;
    size_t end;
  };

  explicit Regex(std::string_view pattern);
  // The pattern that matches `text` alone.
  static std::string escape(std::string_view text);

  // The first match from `position` on, which it moves to where the next may begin. `text` must be valid UTF-8. Throws
  // if backtracking runs away.
  std::optional<Match> find_next(std::string_view text, size_t& position) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace lockstep
