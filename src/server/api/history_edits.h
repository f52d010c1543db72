#pragma once

#include "server/api/conversation.h"

// What a client may ask the server to leave out of its history. Nothing is left out unasked.
namespace lockstep {

// OpenAI's `truncation: "auto"`. If the prompt does not fit, its oldest turns go until there is room for a reply.
void drop_oldest_turns(const ApiCall& call, ClientChat& conversation, int max_tokens);

// Anthropic's `context_management.edits`.
void apply_context_edits(const ApiCall& call, ClientChat& conversation);

// Clears the reasoning of all but the last `kept` turns. A turn lasts from one user message to the next.
void clear_reasoning(ClientChat& conversation, int kept);

}  // namespace lockstep
