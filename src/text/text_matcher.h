#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace lockstep {

// Follows one text through a schema, a pattern, a list of choices or a grammar.
class TextMatcher {
 public:
  virtual ~TextMatcher() = default;

  // Advances by these bytes. False if no allowed text starts that way, after which the matcher is of no further use.
  virtual bool accept(std::string_view bytes) = 0;
  // Whether the bytes so far are an allowed text.
  virtual bool complete() = 0;
};

// Any thread may call it.
using TextMatcherMaker = std::function<std::unique_ptr<TextMatcher>()>;

}  // namespace lockstep
