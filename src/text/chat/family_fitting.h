// What the templates of single families demand of a conversation, and no probe could find out.
#pragma once

#include "text/chat/conversation.h"

namespace lockstep {

// Mistral's take call ids of nine letters and digits. Any other id is replaced by a hash of it in that form.
void shorten_call_ids(Conversation& conversation);

// Harmony's has one place for the text before a call, and joins parts of a tool's definition as strings.
void fit_to_harmony(Conversation& conversation);

}  // namespace lockstep
