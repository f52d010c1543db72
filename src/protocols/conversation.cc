#include "protocols/conversation.h"

#include <algorithm>
#include <utility>

#include "generate/combined_grammars.h"
#include "text/call_guard.h"
#include "text/chat_template.h"

namespace lockstep {
namespace {

constexpr size_t kMaxSchemaBytes = size_t{256} << 10;
constexpr size_t kMaxNameBytes = 256;

Json message_json(const ClientChat::Message& message) {
  Json json;
  json["role"] = message.role;
  json["content"] = message.text;
  if (!message.reasoning.empty()) json["reasoning_content"] = message.reasoning;
  if (!message.call_id.empty()) json["tool_call_id"] = message.call_id;
  if (!message.name.empty()) json["name"] = message.name;
  for (const ClientChat::Call& call : message.calls) {
    Json& entry = json["tool_calls"].emplace_back();
    entry["id"] = call.id;
    entry["type"] = "function";
    entry["function"]["name"] = call.tool;
    entry["function"]["arguments"] = call.arguments;
  }
  return json;
}

Json tool_json(const ClientChat::Tool& tool) {
  if (tool.verbatim) return tool.verbatim.object();
  Json json;
  json["type"] = "function";
  Json& function = json["function"];
  function["name"] = tool.name;
  function["description"] = tool.description;
  function["parameters"] = parse_json(tool.schema.empty() ? R"({"type":"object","properties":{}})" : tool.schema, "");
  return json;
}

// Sorted by name.
std::vector<std::string> callable_tools(const ClientChat& conversation) {
  std::vector<std::string> names;
  for (const auto& [name, place] : conversation.tool_places) {
    if (conversation.tool_use != ClientChat::ToolUse::kNone && conversation.tools[place].callable)
      names.push_back(name);
  }
  return names;
}

void check_tool_choice(const ClientChat& conversation) {
  const auto refuse = [](const std::string& problem) { return ApiError(400, problem, "", "tool_choice"); };
  const std::vector<std::string> callable = callable_tools(conversation);
  if (conversation.tool_use == ClientChat::ToolUse::kRequired && callable.empty()) {
    throw refuse("tool_choice requires a call, but there are no tools");
  }
  if (conversation.tool_use == ClientChat::ToolUse::kNamed &&
      !std::binary_search(callable.begin(), callable.end(), conversation.named_tool)) {
    throw refuse(fmt::format("tool_choice names \"{:.256}\", which is not in tools", conversation.named_tool));
  }
}

// Each list of a request has this limit, and so do the lists inside its messages together.
void check_length(const ClientChat& conversation) {
  size_t calls = 0;
  for (const auto& message : conversation.messages) calls += message.calls.size();
  if (std::max(conversation.messages.size(), calls) > Field::kMaxItems) {
    throw ApiError(400, fmt::format("the conversation has more than {} messages or calls", Field::kMaxItems));
  }
}

// Leaves only the callable tools in `format`. Returns what keeps the model from the others, or null if there are none.
std::shared_ptr<const Grammar> withhold_tools(const Tokenizer& tokenizer, const ClientChat& conversation,
                                              ReplyFormat& format) {
  const std::vector<std::string> callable = callable_tools(conversation);
  if (callable.size() == conversation.tools.size()) return nullptr;
  std::shared_ptr<const Grammar> guard = guard_calls(tokenizer, format, callable);
  Json schemas = Json::object();
  for (const std::string& name : callable) schemas[name] = format.tools->at(name);
  format.tools = callable.empty() ? nullptr : std::make_shared<const Json>(std::move(schemas));
  if (callable.empty()) format.tool_syntax = ToolSyntax::kNone;
  return guard;
}

// Nothing if the request leaves it to the effort and the template.
std::optional<bool> read_thinking_switch(const Field& body, const ClientChat& conversation) {
  const Field enabled = Field::one_of_aliases({body["reasoning"]["enabled"], body["reasoning"]["enable"]});
  const Field thinking = body["thinking"].otherwise(enabled);
  if (!thinking) return std::nullopt;
  const std::string type = thinking.is_object()
                               ? thinking["type"].one_of({"enabled", "adaptive", "between_tools", "disabled"})
                               : (thinking.boolean_or(false) ? "enabled" : "disabled");
  const bool is_on = type != "disabled";
  if (enabled.boolean_or(is_on) != is_on) enabled.refuse("contradicts thinking");
  return type == "between_tools" ? conversation.follows_result() : is_on;
}

ChatPrompt render(const ApiCall& call, const ClientChat& conversation, std::optional<int> context) {
  check_length(conversation);
  check_tool_choice(conversation);
  ChatRequest chat;
  for (const auto& message : conversation.messages) chat.messages.push_back(message_json(message));
  for (const auto& tool : conversation.tools) chat.tools.push_back(tool_json(tool));
  chat.parallel_tool_calls = conversation.parallel_calls;
  if (!conversation.template_variables.members(256).empty()) chat.variables = conversation.template_variables.object();
  if (conversation.asks_to_think && conversation.effort != "none") chat.variables.emplace("enable_thinking", true);
  chat.reasoning_effort = conversation.effort;
  chat.add_generation_prompt = conversation.add_generation_prompt;
  chat.continue_final_message = conversation.continue_final_message;
  chat.now = call.stamp.created;
  chat.context = context;
  return call.model.chat_template.render(chat);
}

}  // namespace

void ClientChat::add_tool(Tool tool, const Field& source) {
  const auto [place, is_new] = tool_places.emplace(tool.name, tools.size());
  if (is_new && tools.size() == kMaxTools) source.refuse(fmt::format("is beyond the limit of {} tools", kMaxTools));
  (is_new ? tools.emplace_back() : tools[place->second]) = std::move(tool);
}

ClientChat::Tool& ClientChat::tool_named(const std::string& name, const Field& source) {
  const auto place = tool_places.find(name);
  if (place == tool_places.end()) source.refuse(fmt::format("names \"{:.256}\", which is not in tools", name));
  return tools[place->second];
}

void ClientChat::allow_only(const std::map<std::string, Field>& names) {
  for (Tool& tool : tools) tool.callable = false;
  for (const auto& [name, source] : names) tool_named(name, source).callable = true;
}

bool ClientChat::follows_result() const {
  // Claude Code puts a note of its own after a result.
  const auto last = messages.rbegin() + (!messages.empty() && messages.back().role == "system" ? 1 : 0);
  return last != messages.rend() && last->role == "tool";
}

Author ClientChat::author_of_next(std::string_view role) const {
  return role == "tool" || (role == "user" && follows_result()) ? Author::kTool : Author::kClient;
}

const std::string& read_name(const Field& name) {
  if (name.string().size() > kMaxNameBytes) name.refuse(fmt::format("is over {} bytes", kMaxNameBytes));
  return name.string();
}

bool is_called_directly(const Field& tool) {
  const std::vector<Field> callers = tool["allowed_callers"].items();
  return callers.empty() ||
         std::any_of(callers.begin(), callers.end(), [](const Field& caller) { return caller.string() == "direct"; });
}

std::string read_schema(const Field& schema) {
  if (!schema) return {};
  std::string text = dump_json(schema.object());
  if (text.size() > kMaxSchemaBytes) {
    schema.refuse(fmt::format("has {} bytes; the limit for a schema is {}", text.size(), kMaxSchemaBytes));
  }
  return text;
}

std::string read_effort(const Field& effort) {
  return effort ? effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"}) : "";
}

void read_reasoning(const Field& body, ClientChat& conversation) {
  const Field reasoning = body["reasoning"];
  conversation.effort = read_effort(Field::one_of_aliases(
      {body["reasoning_effort"], reasoning["effort"], reasoning["reasoning_effort"], body["output_config"]["effort"]}));
  if (const std::optional<bool> thinks = read_thinking_switch(body, conversation)) {
    conversation.asks_to_think = *thinks;
    if (!*thinks) conversation.effort = "none";
  }
  const Field thinking = body["thinking"].is_object() ? body["thinking"] : Field();
  const Field budget = Field::one_of_aliases({thinking["budget_tokens"], body["thinking_token_budget"],
                                              body["thinking_budget_tokens"], body["reasoning_budget_tokens"]});
  if (budget) conversation.reasoning_budget = budget.limit_or(0);
  conversation.template_variables = body["chat_template_kwargs"];
}

void read_reply_format(const Field& format, const Field& holder, ClientChat& conversation) {
  if (!format) return;
  const std::string type = format["type"].one_of({"text", "json_object", "json_schema"});
  if (type == "text") return;
  conversation.json_reply = true;
  conversation.reply_schema = read_schema(holder["schema"].otherwise(format["schema"]));
  if (type == "json_schema" && conversation.reply_schema.empty()) holder["schema"].refuse("is required");
}

ClientChat::ToolUse read_tool_use(const Field& mode) {
  const std::string name = mode ? mode.one_of({"auto", "none", "required"}) : "auto";
  if (name == "auto") return ClientChat::ToolUse::kAuto;
  return name == "none" ? ClientChat::ToolUse::kNone : ClientChat::ToolUse::kRequired;
}

std::shared_ptr<const Grammar> reply_grammar(const ServedModel& model, const ClientChat& conversation,
                                             const ReplyFormat& format) {
  const auto calls = [&] {
    return model.grammars.compile({.kind = GrammarSpec::Kind::kToolCall, .tool_name = conversation.named_tool}, format);
  };
  if (conversation.tool_use == ClientChat::ToolUse::kRequired || conversation.tool_use == ClientChat::ToolUse::kNamed) {
    return calls();
  }
  if (!conversation.json_reply) return nullptr;
  const auto kind = conversation.reply_schema.empty() ? GrammarSpec::Kind::kJsonObject : GrammarSpec::Kind::kJsonSchema;
  auto json = model.grammars.compile({.kind = kind, .schema = conversation.reply_schema}, format);
  return format.tool_syntax == ToolSyntax::kNone ? json : either_grammar(json, calls());
}

void set_grammar(const ApiCall& call, const std::shared_ptr<const Grammar>& grammar, Request& request) {
  if (!grammar) return;
  if (const Field ignore_eos = call.body["ignore_eos"]; ignore_eos.is_set()) {
    ignore_eos.refuse("cannot be combined with a response format, a required call or a thinking budget");
  }
  request.make_constraint = [grammar] { return grammar->start(); };
}

std::vector<TokenId> prompt_tokens(const ApiCall& call, const ClientChat& conversation) {
  return render(call, conversation, std::nullopt).tokens;
}

bool is_longer(const ApiCall& call, const ClientChat& conversation, int tokens) {
  try {
    return std::ssize(render(call, conversation, tokens).tokens) > tokens;
  } catch (const ContextOverflow&) {
    return true;
  }
}

Task chat_task(const ApiCall& call, const ClientChat& conversation, Request request) {
  const ServedModel& model = call.model;
  ChatPrompt prompt = render(call, conversation, model.engine.context());
  request.prompt = std::move(prompt.tokens);
  validate(request, model.engine.vocabulary(), model.engine.context());  // before a grammar is compiled in vain
  request.checkpoint_hints = model.checkpoint_hints(request.prompt);

  const std::shared_ptr<const Grammar> guard = withhold_tools(model.tokenizer, conversation, prompt.reply_format);
  std::shared_ptr<const Grammar> grammar = reply_grammar(model, conversation, prompt.reply_format);
  const int room = std::min(request.max_tokens, model.engine.context() - static_cast<int>(request.prompt.size()));
  if (conversation.reasoning_budget && *conversation.reasoning_budget < room - 1) {
    grammar = limit_reasoning(grammar ? grammar : guard, *conversation.reasoning_budget, model.tokenizer,
                              prompt.reply_format);
  }
  set_grammar(call, grammar, request);
  if (guard && !grammar) request.make_constraint = [guard] { return guard->start(); };

  Task task{.format = std::move(prompt.reply_format), .stream = call.body["stream"].boolean_or(false)};
  task.requests.push_back(std::move(request));
  return task;
}

}  // namespace lockstep
