#pragma once

#include <string>

#include "text/grammar.h"

namespace lockstep {

// The whole reply, reasoning included, as one of XGrammar's structural tags. Throws an Error for a faulty schema.
std::string describe_reply(const GrammarSpec& spec, const ReplyFormat& format);

}  // namespace lockstep
