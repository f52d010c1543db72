#pragma once

#include "base/error.h"

namespace lockstep {

// The prompt does not fit. Not a UsageError: the call was well formed, so the command line exits with 1.
class ContextOverflow : public Error {
 public:
  enum class Count { kExact, kAtLeast };

  ContextOverflow(int prompt_tokens, int context, Count count = Count::kExact)
      : Error(fmt::format("the prompt has {}{} tokens, but the maximum context length is {} tokens{}",
                          count == Count::kAtLeast ? "at least " : "", prompt_tokens, context,
                          prompt_tokens == context ? ", which leaves none for a reply" : "")),
        prompt_tokens(prompt_tokens),
        context(context),
        count(count) {}

  int prompt_tokens;
  int context;
  Count count;  // A prompt that is far too long is refused before all of it is tokenized.
};

}  // namespace lockstep
