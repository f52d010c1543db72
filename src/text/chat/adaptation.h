#pragma once

#include "text/chat/conversation.h"
#include "text/chat/template_traits.h"

namespace lockstep {

// A replayed reply may hold its reasoning inline. This counts each `marker` in it as the model's, not as users' text.
MarkedText with_own_marker(MarkedText content, std::string_view marker);

// Rewrites a conversation into what the template can express. Pass the rendered prompt through finish_prompt.
void adapt_conversation(const TemplateTraits& traits, Conversation& conversation);

// Makes finish_prompt end the prompt right after this message's content.
void leave_open(Message& message);

// Removes the scaffolding that the two functions above put in.
MarkedText finish_prompt(MarkedText rendered, bool left_open);

}  // namespace lockstep
