#pragma once

#include <memory>

#include "text/grammar.h"

// Grammars made of other grammars.
namespace lockstep {

// Allows the replies of both: a request with tools and a schema may call a tool or give its final answer.
std::shared_ptr<const Grammar> either_grammar(std::shared_ptr<const Grammar> first,
                                              std::shared_ptr<const Grammar> second);

// Closes the reasoning after `budget` tokens, and otherwise allows what `rest` does: anything, if it is null.
std::shared_ptr<const Grammar> limit_reasoning(std::shared_ptr<const Grammar> rest, int budget,
                                               const Tokenizer& tokenizer, const ReplyFormat& format);

}  // namespace lockstep
