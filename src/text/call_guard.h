#pragma once

#include <memory>
#include <span>
#include <string>

#include "text/grammar.h"

namespace lockstep {

// Leaves a reply free, except that a call in `format`'s syntax must name one of `tools`. With no tools, no call can
// begin. The prompt can then list every tool whatever a request allows, and so stay cached.
std::shared_ptr<const Grammar> guard_calls(const Tokenizer& tokenizer, const ReplyFormat& format,
                                           std::span<const std::string> tools);

}  // namespace lockstep
