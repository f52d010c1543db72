// POST /v1/messages and /v1/messages/count_tokens: Anthropic's API.
#include <algorithm>
#include <utility>

#include "base/log.h"
#include "protocols/anthropic/history_edits.h"
#include "protocols/anthropic/messages_writer.h"
#include "protocols/conversation.h"
#include "protocols/json_writer.h"
#include "protocols/settings.h"
#include "protocols/unsupported_fields.h"

namespace lockstep {
namespace {

// Claude Code changes this block with every request, which would defeat the prefix cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";
constexpr int kMaxLoggedTools = 16;

std::vector<Field> blocks_of(const Field& content) {
  return content.is_array() ? content.items() : std::vector{content};
}

class MessagesReader {
 public:
  explicit MessagesReader(const Field& body) {
    for (const Field& tool : body["tools"].items(kMaxTools)) read_tool(tool);
    read_tool_choice(body["tool_choice"]);
    read_system(body["system"]);
    read_messages(body["messages"]);
    read_thinking(body);
    const Field format = Field::one_of_aliases({body["output_config"]["format"], body["output_format"]});
    read_reply_format(format, format, conversation_);
  }

  ClientChat take() { return std::move(conversation_); }

 private:
  void read_tool(const Field& tool) {
    if (const std::string type = tool["type"].string_or("custom"); type != "custom" && !tool["input_schema"]) {
      if (++skipped_tools_ <= kMaxLoggedTools) {
        log_warning("skipping a tool of type {:.40}, which only Anthropic's service defines", type);
      }
      return;
    }
    std::string description = tool["description"].string_or("");
    for (const Field& example : tool["input_examples"].items()) description += "\nExample input: " + example.dump();
    conversation_.add_tool({.name = read_name(tool["name"]),
                            .description = std::move(description),
                            .schema = read_schema(tool["input_schema"]),
                            .callable = is_called_directly(tool)},
                           tool);
  }

  void read_tool_choice(const Field& choice) {
    if (!choice) return;
    const std::string type = choice["type"].one_of({"auto", "any", "tool", "none"});
    if (type == "any") conversation_.tool_use = ClientChat::ToolUse::kRequired;
    if (type == "none") conversation_.tool_use = ClientChat::ToolUse::kNone;
    if (type == "tool") {
      conversation_.tool_use = ClientChat::ToolUse::kNamed;
      conversation_.named_tool = choice["name"].string();
    }
    conversation_.parallel_calls = !choice["disable_parallel_tool_use"].boolean_or(false);
  }

  void read_system(const Field& system) {
    std::string joined;
    for (const Field& block : blocks_of(system)) {
      std::string text = read_content(block, Author::kClient);
      if (text.starts_with(kBillingHeader)) {
        // In a plain string, the real prompt follows on the next line.
        const size_t line_end = system.is_string() ? text.find('\n') : std::string::npos;
        text.erase(0, line_end == std::string::npos ? text.size() : line_end + 1);
      }
      if (!text.empty()) joined.append(joined.empty() ? "" : "\n\n").append(text);
    }
    if (!joined.empty()) conversation_.messages.push_back({.role = "system", .text = std::move(joined)});
    system_messages_ = conversation_.messages.size();
  }

  void read_messages(const Field& list) {
    const std::vector<Field> messages = list.items();
    const auto is_users = [](const Field& message) { return message["role"].string_or("") == "user"; };
    const auto after_last_user = std::find_if(messages.rbegin(), messages.rend(), is_users).base();
    for (auto message = messages.begin(); message != messages.end(); ++message) {
      const Field clear_at = (*message)["clear_at"];
      const bool expires = clear_at && clear_at.one_of({"never", "next_user_message"}) != "never";
      read_message(*message, expires && message < after_last_user);
    }
    if (conversation_.messages.size() == system_messages_) list.refuse("must hold at least one message");
    const ClientChat::Message& last = conversation_.messages.back();
    conversation_.continue_final_message = last.role == "assistant" && last.calls.empty();
    conversation_.add_generation_prompt = !conversation_.continue_final_message;
  }

  // Tool results are blocks of a message here, and messages of their own in templates.
  void read_message(const Field& field, bool expired) {
    const std::string role = field["role"].one_of({"user", "assistant", "system"});
    const Field effort = field["output_config"]["effort"];
    if (effort) latest_effort_ = read_effort(effort);
    if (!effort && !field["content"]) field["content"].refuse("is required");
    ClientChat::Message message{.role = role};
    // An empty message is a turn all the same, unless it only carried what stands elsewhere.
    bool is_carrier = role == "system";
    for (const Field& block : blocks_of(field["content"])) {
      const std::string type = block.is_object() ? block["type"].string() : "text";
      is_carrier |= type.ends_with("tool_result") || type == "compaction";
      read_block(block, type, message);
    }
    if (!expired && !(is_carrier && is_empty(message))) conversation_.messages.push_back(std::move(message));
  }

  static bool is_empty(const ClientChat::Message& message) {
    return message.text.empty() && message.reasoning.empty() && message.calls.empty();
  }

  // Histories that began on Anthropic's service hold the calls and results of its own tools, too.
  void read_block(const Field& block, std::string_view type, ClientChat::Message& message) {
    if (type == "thinking") {
      message.reasoning += block["thinking"].string();
    } else if (type.ends_with("tool_use")) {
      const Field input = block["input"];
      message.calls.push_back({.id = block["id"].string_or(""),
                               .tool = block["name"].string(),
                               .arguments = input.is_object() ? input.dump() : input.string_or("{}")});
    } else if (type.ends_with("tool_result")) {
      if (!message.calls.empty()) conversation_.messages.push_back(std::exchange(message, {.role = message.role}));
      read_result(block);
    } else if (type == "tool_addition" || type == "tool_removal") {
      read_tool_change(block["tool"], type == "tool_addition");
    } else if (type == "compaction") {
      read_summary(block, message);
    } else if (type != "redacted_thinking" && type != "fallback" && type != "mcp_tool_listing") {
      append_content(message.text, block, conversation_.author_of_next(message.role));
    }
  }

  void read_result(const Field& block) {
    const bool failed = block["is_error"].boolean_or(false) ||
                        (block["status"] && block["status"].one_of({"completed", "failed"}) == "failed");
    std::string text = failed ? "Error: " : "";
    append_content(text, block["content"], Author::kTool);
    conversation_.messages.push_back(
        {.role = "tool", .text = std::move(text), .call_id = block["tool_use_id"].string_or("")});
  }

  void read_tool_change(const Field& tool, bool adds) {
    if (tool["type"].one_of({"tool_reference", "tool_definition"}) == "tool_definition") {
      read_tool(tool["definition"]);
    } else if (conversation_.tool_places.contains(tool["name"].string())) {  // A hosted tool is not among them.
      conversation_.tool_named(tool["name"].string(), tool).callable = adds;
    }
  }

  // The summary stands for everything before it. A compaction that failed has none.
  void read_summary(const Field& block, ClientChat::Message& message) {
    if (!block["content"]) return;
    message = {.role = message.role};
    conversation_.messages.resize(system_messages_);
    conversation_.messages.push_back({.role = "user", .text = block["content"].string()});
    for (const Field& change : block["tool_changes"].items()) {
      read_tool_change(change["tool"], change["type"].string() == "tool_addition");
    }
  }

  // As in Anthropic's service, the model thinks only when asked to.
  void read_thinking(const Field& body) {
    read_reasoning(body, conversation_);
    std::string& effort = conversation_.effort;
    if (effort != "none" && !latest_effort_.empty()) effort = latest_effort_;
    if (effort.empty()) effort = conversation_.asks_to_think ? "medium" : "none";
  }

  ClientChat conversation_;
  size_t system_messages_ = 0;
  int skipped_tools_ = 0;
  std::string latest_effort_;  // that a message has set
};

ClientChat read_conversation(const ApiCall& call) {
  ClientChat conversation = MessagesReader(call.body).take();
  apply_context_edits(call, conversation);
  return conversation;
}

}  // namespace

ApiAnswer create_message(const ApiCall& call) {
  refuse_unsupported(call.body, RequestKind::kMessage);
  Request request = read_settings(call);
  Task task = chat_task(call, read_conversation(call), std::move(request));
  task.stop_strings = read_stop_strings(call.body);
  task.writer = make_messages_writer(call, task);
  return task;
}

ApiAnswer count_message_tokens(const ApiCall& call) {
  refuse_unsupported(call.body, RequestKind::kMessageTokens);
  const size_t count = prompt_tokens(call, read_conversation(call)).size();
  return JsonWriter().object().field("input_tokens", count).finish();
}

}  // namespace lockstep
