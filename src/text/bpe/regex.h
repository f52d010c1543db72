#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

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

  // Replaces `matches` with those in `text`, which must be valid UTF-8. Throws if backtracking runs away.
  void find_all(std::string_view text, std::vector<Match>& matches) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace lockstep
