#include "protocols/chat_fields.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxVariables = 256;

// Whether the messages so far end with a tool's result.
bool follows_result(const Chat& chat) {
  const std::vector<ClientMessage>& messages = chat.messages;
  // Claude Code puts a note of its own after a result.
  const auto last = messages.rbegin() + (!messages.empty() && messages.back().role == "system" ? 1 : 0);
  return last != messages.rend() && last->role == "tool";
}

// Nothing if the request leaves it to the effort and the template.
std::optional<bool> read_thinking_switch(const Field& body, const Chat& chat) {
  const Field enabled = Field::one_of_aliases({body["reasoning"]["enabled"], body["reasoning"]["enable"]});
  const Field thinking = body["thinking"].otherwise(enabled);
  if (!thinking) return std::nullopt;
  const std::string type = thinking.is_object()
                               ? thinking["type"].one_of({"enabled", "adaptive", "between_tools", "disabled"})
                               : (thinking.boolean_or(false) ? "enabled" : "disabled");
  const bool is_on = type != "disabled";
  if (enabled.boolean_or(is_on) != is_on) enabled.refuse("contradicts thinking");
  return type == "between_tools" ? follows_result(chat) : is_on;
}

}  // namespace

Chat& begin_chat(const ApiCall& call, GenerationRequest& request) {
  Chat& chat = request.input.emplace<Chat>();
  chat.now = call.metadata.created;
  chat.image_obstacle = call.model.images.obstacle;
  return chat;
}

Json function_tool(const std::string& name, const std::string& description, const Field& parameters) {
  Json tool;
  tool["type"] = "function";
  Json& function = tool["function"];
  function["name"] = name;
  function["description"] = description;
  const bool has_parameters = !read_schema(parameters).empty();
  function["parameters"] =
      has_parameters ? parameters.object() : parse_json(R"({"type":"object","properties":{}})", "");
  return tool;
}

void add_tool(Chat& chat, Json definition, bool callable, const Field& source) {
  const auto name = definition["function"]["name"].get<std::string>();
  chat.add_tool(name, std::move(definition), callable, source["strict"].boolean_or(false));
  if (chat.tools.size() > kMaxTools) source.refuse("is beyond the limit of {} tools", kMaxTools);
}

void allow_only(Chat& chat, const std::map<std::string, Field>& names) {
  for (const auto& [name, source] : names) {
    if (!chat.tool_index.contains(name)) source.refuse("names \"{:.256}\", which is not in tools", name);
  }
  for (auto& [name, entry] : chat.tool_index) entry.callable = names.contains(name);
}

Json read_arguments(const Field& arguments) {
  return arguments.is_object() ? arguments.object() : parse_call_arguments(arguments.string_or(""));
}

Author author_of_next(const Chat& chat, std::string_view role) {
  return role == "tool" || (role == "user" && follows_result(chat)) ? Author::kTool : Author::kClient;
}

const std::string& read_name(const Field& name) {
  if (name.string().size() > kMaxNameBytes) name.refuse("is over {} bytes", kMaxNameBytes);
  return name.string();
}

bool is_called_directly(const Field& tool) {
  const std::vector<Field> callers = tool["allowed_callers"].items();
  return callers.empty() ||
         std::any_of(callers.begin(), callers.end(), [](const Field& caller) { return caller.string() == "direct"; });
}

std::string read_effort(const Field& effort) {
  return effort ? effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"}) : "";
}

void read_reasoning(const Field& body, Chat& chat) {
  const Field reasoning = body["reasoning"];
  chat.reasoning_effort = read_effort(Field::one_of_aliases(
      {body["reasoning_effort"], reasoning["effort"], reasoning["reasoning_effort"], body["output_config"]["effort"]}));
  if (const std::optional<bool> thinks = read_thinking_switch(body, chat)) {
    chat.asks_to_think = *thinks;
    if (!*thinks) chat.reasoning_effort = "none";
  }
  const Field thinking = body["thinking"].is_object() ? body["thinking"] : Field();
  const Field budget = Field::one_of_aliases({thinking["budget_tokens"], body["thinking_token_budget"],
                                              body["thinking_budget_tokens"], body["reasoning_budget_tokens"]});
  if (budget) chat.reasoning_budget = budget.limit_or(0);
  const Field variables = body["chat_template_kwargs"];
  if (!variables.members(kMaxVariables).empty()) chat.variables = variables.object();
}

ToolUse read_tool_use(const Field& mode) {
  const std::string name = mode ? mode.one_of({"auto", "none", "required"}) : "auto";
  if (name == "auto") return ToolUse::kAuto;
  return name == "none" ? ToolUse::kNone : ToolUse::kRequired;
}

}  // namespace lockstep
