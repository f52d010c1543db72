#pragma once

#include "protocols/conversation.h"

// What a client may ask the server to leave out of its history. Nothing is left out unasked.
namespace lockstep {

// OpenAI's `truncation: "auto"`. If the prompt does not fit, its oldest turns go until there is room for a reply.
// Returns whether any went.
bool drop_oldest_turns(const ApiCall& call, ClientChat& conversation, int max_tokens);

// Anthropic's `context_management.edits`.
void apply_context_edits(const ApiCall& call, ClientChat& conversation);

// OpenAI's `reasoning.context: "current_turn"`: only what was thought since the last user message stays.
void clear_earlier_reasoning(ClientChat& conversation);

}  // namespace lockstep
