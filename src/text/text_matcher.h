#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace lockstep {

// Follows one text through a schema, a pattern, a list of choices or a grammar.
class TextMatcher {
 public:
  virtual ~TextMatcher() = default;

  virtual void append(std::string_view bytes) = 0;
  // Why the bytes so far are not an allowed text, or nothing if they are one.
  virtual std::string fault() = 0;
};

// Any thread may call it.
using TextMatcherMaker = std::function<std::unique_ptr<TextMatcher>()>;

}  // namespace lockstep
