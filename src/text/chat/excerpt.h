#pragma once

#include <cstddef>

#include "text/chat/conversation.h"

namespace lockstep {

// Roughly the size of the conversation's prompt.
size_t size_in_bytes(const Conversation& conversation);

// A smaller conversation whose prompt is no longer than that of the whole: the messages up to the first question, and
// about `bytes` of the last ones. Only users' and tools' texts are cut short, since templates look into the others
// for what to leave out.
Conversation excerpt_of(const Conversation& conversation, size_t bytes);

}  // namespace lockstep
