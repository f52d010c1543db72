#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/api/routes.h"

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
    std::vector<std::string> texts;
    std::string reasoning;
    std::vector<Call> calls;
    std::string call_id;  // that a tool result answers
    std::string name;
  };

  struct Tool {
    std::string name;
    std::string description;
    std::string schema;  // JSON text; empty for no parameters
    Field verbatim;      // a definition that is in the templates' shape already
  };

  enum class ToolUse : uint8_t { kAuto, kNone, kRequired, kNamed };

  // Drops the tools that are not named.
  void keep_tools(const std::vector<std::string>& names);

  std::vector<Message> messages;
  std::vector<Tool> tools;
  ToolUse tool_use = ToolUse::kAuto;
  std::string named_tool;
  bool parallel_calls = true;

  bool json_reply = false;
  std::string reply_schema;  // empty allows any object

  std::string effort;
  std::optional<int> reasoning_budget;
  Field template_variables;
  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

// A string, or a list of parts that must all be text.
std::vector<std::string> read_texts(const Field& content);
// JSON text, within the size limit; empty if the field is absent.
std::string read_schema(const Field& schema);
std::string read_effort(const Field& effort);
// `format` has the type, and `holder` the schema.
void read_reply_format(const Field& format, const Field& holder, ClientChat& conversation);
// "auto", "none" or "required".
ClientChat::ToolUse read_tool_use(const Field& mode);

// Null if the reply is free.
std::shared_ptr<const Grammar> reply_grammar(const ServedModel& model, const ClientChat& conversation,
                                             const ReplyFormat& format);
void set_grammar(const ApiCall& call, const std::shared_ptr<const Grammar>& grammar, Request& request);

std::vector<TokenId> prompt_tokens(const ApiCall& call, const ClientChat& conversation);
// Renders the prompt into `request` and compiles what constrains the reply. The caller adds the writer.
Task chat_task(const ApiCall& call, const ClientChat& conversation, Request request);

// Reads the messages and tools of a chat completion request.
ClientChat read_chat_conversation(const Field& body);

}  // namespace lockstep
