// What the readers of the three chat APIs have in common.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "generate/chat.h"
#include "protocols/api_call.h"
#include "protocols/content.h"

namespace lockstep {

inline constexpr size_t kMaxTools = 1024;

// Makes the request's input an empty chat.
Chat& begin_chat(const ApiCall& call, GenerationRequest& request);

// A tool in the shape that templates expect. Without `parameters` it takes none.
Json function_tool(const std::string& name, const std::string& description, const Field& parameters);
// `source` is where the request defines the tool, and says whether it is strict.
void add_tool(Chat& chat, Json definition, bool callable, const Field& source);
// Leaves only these tools callable. Refuses the field of a name that is no tool's.
void allow_only(Chat& chat, const std::map<std::string, Field>& names);
// The name of a tool or a namespace, within the size limit.
const std::string& read_name(const Field& name);
// Whether a tool's `allowed_callers` lets the model call it, and not only programs that a hosted tool runs.
bool is_called_directly(const Field& tool);
// "auto", "none" or "required".
ToolUse read_tool_use(const Field& mode);
// The arguments of a replayed call: an object, or JSON text that may be broken.
Json read_arguments(const Field& arguments);

// Clients whose API has no room for an image in a tool's result put it in the user message that follows.
Author author_of_next(const Chat& chat, std::string_view role);

std::string read_effort(const Field& effort);
// The effort, the thinking switch and the budget, under any API's names, and the template's variables. Call it once
// the messages have been read.
void read_reasoning(const Field& body, Chat& chat);

// Reads the messages, tools and response format of a chat completion request.
Chat& read_chat_completion(const ApiCall& call, GenerationRequest& request);

// What a client may ask the server to leave out of its history (history_edits.cc). Nothing is left out unasked.

// OpenAI's `truncation: "auto"`. If the prompt does not fit, its oldest turns go until there is room for a reply.
// Returns whether any went.
bool drop_oldest_turns(const ServedModel& model, Chat& chat, int max_tokens);

// Anthropic's `context_management.edits`.
void apply_context_edits(const ApiCall& call, Chat& chat);

// OpenAI's `reasoning.context: "current_turn"`: only what was thought since the last user message stays.
void clear_earlier_reasoning(Chat& chat);

}  // namespace lockstep
