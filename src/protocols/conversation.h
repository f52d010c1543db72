#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocols/content.h"
#include "protocols/routes.h"

namespace lockstep {

inline constexpr size_t kMaxTools = 1024;

// What the three chat APIs have in common. Its Fields point into the request body.
struct ClientChat {
  struct Call {
    std::string id;
    std::string tool;
    std::string arguments;  // JSON text, possibly broken
  };

  struct Message {
    std::string role;
    std::string text;
    std::string reasoning;
    std::vector<Call> calls;
    std::string call_id;  // that a tool result answers
    std::string name;
  };

  struct Tool {
    std::string name;
    std::string description;
    std::string schema;    // JSON text; empty for no parameters
    Field verbatim;        // a definition that is in the templates' shape already
    bool callable = true;  // the prompt lists it either way, so that it stays cached
  };

  enum class ToolUse : uint8_t { kAuto, kNone, kRequired, kNamed };

  // Replaces an earlier tool of the same name. `source` is where the request defines it.
  void add_tool(Tool tool, const Field& source);
  // Refuses `source` if there is no such tool.
  Tool& tool_named(const std::string& name, const Field& source);
  void allow_only(const std::map<std::string, Field>& names);
  // Whether the messages so far end with a tool's result.
  bool follows_result() const;
  // Clients whose API has no room for an image in a tool's result put it in the user message that follows.
  Author author_of_next(std::string_view role) const;

  std::vector<Message> messages;
  std::vector<Tool> tools;
  std::map<std::string, size_t> tool_places;
  ToolUse tool_use = ToolUse::kAuto;
  std::string named_tool;
  bool parallel_calls = true;

  bool json_reply = false;
  std::string reply_schema;  // empty allows any object

  std::string effort;
  bool asks_to_think = false;  // even of a template that does not think by default
  std::optional<int> reasoning_budget;
  Field template_variables;
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// JSON text, within the size limit; empty if the field is absent.
std::string read_schema(const Field& schema);
std::string read_effort(const Field& effort);
// A tool's or a namespace's.
const std::string& read_name(const Field& name);
// Whether a tool's `allowed_callers` lets the model call it, and not only programs that a hosted tool runs.
bool is_called_directly(const Field& tool);
// The effort, the thinking switch and the budget, under any API's names, and the template's variables. Comes after
// the messages.
void read_reasoning(const Field& body, ClientChat& conversation);
// `format` has the type, and `holder` the schema.
void read_reply_format(const Field& format, const Field& holder, ClientChat& conversation);
// "auto", "none" or "required".
ClientChat::ToolUse read_tool_use(const Field& mode);

// Null if the reply is free.
std::shared_ptr<const Grammar> reply_grammar(const ServedModel& model, const ClientChat& conversation,
                                             const ReplyFormat& format);
void set_grammar(const ApiCall& call, const std::shared_ptr<const Grammar>& grammar, Request& request);

std::vector<TokenId> prompt_tokens(const ApiCall& call, const ClientChat& conversation);
// Does not tokenize much more of the prompt than it takes to tell.
bool is_longer(const ApiCall& call, const ClientChat& conversation, int tokens);
// Renders the prompt into `request` and compiles what constrains the reply. The caller adds the writer.
Task chat_task(const ApiCall& call, const ClientChat& conversation, Request request);

// Reads the messages and tools of a chat completion request.
ClientChat read_chat_conversation(const Field& body);

}  // namespace lockstep
