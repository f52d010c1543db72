// POST /v1/messages and /v1/messages/count_tokens: Anthropic's API.
#include <algorithm>
#include <utility>

#include "base/log.h"
#include "protocols/chat_fields.h"
#include "protocols/json_writer.h"
#include "protocols/routes.h"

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
  explicit MessagesReader(Chat& chat) : chat_(chat) {}

  void read(const Field& body) {
    for (const Field& tool : body["tools"].items(kMaxTools)) read_tool(tool);
    read_tool_choice(body["tool_choice"]);
    read_system(body["system"]);
    read_messages(body["messages"]);
    read_thinking(body);
  }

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
    add_tool(chat_, function_tool(read_name(tool["name"]), description, tool["input_schema"]), is_called_directly(tool),
             tool);
  }

  void read_tool_choice(const Field& choice) {
    if (!choice) return;
    const std::string type = choice["type"].one_of({"auto", "any", "tool", "none"});
    if (type == "any") chat_.tool_use = ToolUse::kRequired;
    if (type == "none") chat_.tool_use = ToolUse::kNone;
    if (type == "tool") {
      chat_.tool_use = ToolUse::kNamed;
      chat_.named_tool = choice["name"].string();
    }
    chat_.parallel_tool_calls = !choice["disable_parallel_tool_use"].boolean_or(false);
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
    if (!joined.empty()) chat_.messages.push_back({.role = "system", .text = std::move(joined)});
    system_messages_ = chat_.messages.size();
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
    if (chat_.messages.size() == system_messages_) list.refuse("must hold at least one message");
    const ClientMessage& last = chat_.messages.back();
    chat_.continue_final_message = last.role == "assistant" && last.calls.empty();
    chat_.add_generation_prompt = !chat_.continue_final_message;
  }

  // Tool results are blocks of a message here, and messages of their own in templates.
  void read_message(const Field& field, bool expired) {
    const std::string role = field["role"].one_of({"user", "assistant", "system"});
    const Field effort = field["output_config"]["effort"];
    if (effort) latest_effort_ = read_effort(effort);
    if (!effort && !field["content"]) field["content"].refuse("is required");
    ClientMessage message{.role = role};
    // An empty message is still a turn, unless its blocks became messages or tools of their own.
    bool is_carrier = role == "system";
    for (const Field& block : blocks_of(field["content"])) {
      const std::string type = block.is_object() ? block["type"].string() : "text";
      is_carrier |= type.ends_with("tool_result") || type == "compaction";
      read_block(block, type, message);
    }
    if (!expired && !(is_carrier && is_empty(message))) chat_.messages.push_back(std::move(message));
  }

  static bool is_empty(const ClientMessage& message) {
    return message.text.empty() && message.images.empty() && message.reasoning.empty() && message.calls.empty();
  }

  // Histories that began on Anthropic's service hold the calls and results of its own tools, too.
  void read_block(const Field& block, std::string_view type, ClientMessage& message) {
    if (type == "thinking") {
      message.reasoning += block["thinking"].string();
    } else if (type.ends_with("tool_use")) {
      message.calls.push_back({block["id"].string_or(""), block["name"].string(), read_arguments(block["input"])});
    } else if (type.ends_with("tool_result")) {
      if (!message.calls.empty()) chat_.messages.push_back(std::exchange(message, {.role = message.role}));
      read_result(block);
    } else if (type == "tool_addition" || type == "tool_removal") {
      read_tool_change(block["tool"], type == "tool_addition");
    } else if (type == "compaction") {
      read_summary(block, message);
    } else if (type != "redacted_thinking" && type != "fallback" && type != "mcp_tool_listing") {
      append_content(message, block, author_of_next(chat_, message.role), chat_);
    }
  }

  void read_result(const Field& block) {
    const bool failed = block["is_error"].boolean_or(false) ||
                        (block["status"] && block["status"].one_of({"completed", "failed"}) == "failed");
    ClientMessage result{
        .role = "tool", .text = failed ? "Error: " : "", .call_id = block["tool_use_id"].string_or("")};
    append_content(result, block["content"], Author::kTool, chat_);
    chat_.messages.push_back(std::move(result));
  }

  void read_tool_change(const Field& tool, bool adds) {
    if (tool["type"].one_of({"tool_reference", "tool_definition"}) == "tool_definition") {
      read_tool(tool["definition"]);
    } else if (const auto known = chat_.tool_index.find(tool["name"].string()); known != chat_.tool_index.end()) {
      known->second.callable = adds;  // A hosted tool is not known.
    }
  }

  // The summary stands for everything before it. A compaction that failed has none.
  void read_summary(const Field& block, ClientMessage& message) {
    if (!block["content"]) return;
    message = {.role = message.role};
    chat_.messages.resize(system_messages_);
    chat_.messages.push_back({.role = "user", .text = block["content"].string()});
    for (const Field& change : block["tool_changes"].items()) {
      read_tool_change(change["tool"], change["type"].string() == "tool_addition");
    }
  }

  // As in Anthropic's service, the model thinks only when asked to.
  void read_thinking(const Field& body) {
    read_reasoning(body, chat_);
    std::string& effort = chat_.reasoning_effort;
    if (effort != "none" && !latest_effort_.empty()) effort = latest_effort_;
    if (effort.empty()) effort = chat_.asks_to_think ? "medium" : "none";
  }

  Chat& chat_;
  size_t system_messages_ = 0;
  int skipped_tools_ = 0;
  std::string latest_effort_;  // the last that a message's own output_config has set
};

Chat& read_chat(const ApiCall& call, GenerationRequest& request) {
  Chat& chat = begin_chat(call, request);
  MessagesReader(chat).read(call.body);
  const Field format = Field::one_of_aliases({call.body["output_config"]["format"], call.body["output_format"]});
  request.response_format = read_response_format(call.body, format, format);
  // Anthropic's service takes only schemas whose objects are closed.
  if (format && request.response_format && format["type"].string() != "text") request.response_format->is_strict = true;
  apply_context_edits(call, chat);
  return chat;
}

}  // namespace

ApiAnswer create_message(const ApiCall& call) {
  refuse_unsupported(call.body, RequestKind::kMessage);
  GenerationRequest request = read_settings(call);
  read_chat(call, request);
  const auto make_writer = [](const PlannedReply& plan, const PreparedRequest& prepared) {
    return make_messages_writer(plan.call, prepared);
  };
  return PlannedReply{call, std::move(request), make_writer};
}

ApiAnswer count_message_tokens(const ApiCall& call) {
  refuse_unsupported(call.body, RequestKind::kMessageTokens);
  read_adapter(call);
  GenerationRequest request;
  const size_t count = render_chat(call.model, read_chat(call, request)).tokens.size();
  return JsonWriter().object().field("input_tokens", count).finish();
}

}  // namespace lockstep
