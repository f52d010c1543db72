#pragma once

#include "text/chat/conversation.h"
#include "text/chat/template_traits.h"
#include "text/reply_format.h"

namespace lockstep {

// Rewrites a conversation into what the template can express. Pass the rendered prompt through finish_prompt.
void adapt_conversation(const TemplateTraits& traits, Conversation& conversation);

// Removes the scaffolding that adapt_conversation and Prefill put in. With `left_open`, the prompt ends
// right after the content of the message that Prefill rewrote.
MarkedText finish_prompt(MarkedText rendered, bool left_open);

// The start of a reply that the request supplies, as its last message, for the model to continue.
//
// Templates print only finished thoughts, and many print an empty one before a reply that has none. So a thought that
// is open, or written in the content, is kept from the template and added to the prompt afterwards.
class Prefill {
 public:
  // Rewrites the message so that finish_prompt ends the prompt inside it. Throws a UsageError unless it is the
  // assistant's.
  Prefill(const TemplateTraits& traits, Message& message, bool has_tools);

  // Adds what was kept from the template.
  void complete(MarkedText& prompt) const;
  // Says where in a reply the model goes on.
  void describe(ReplyFormat& format) const;

 private:
  const TemplateTraits& traits_;
  MarkedText kept_;
  std::string after_thought_;
  bool is_empty_;
  bool in_thought_ = false;
};

}  // namespace lockstep
