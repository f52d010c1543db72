#include "server/api/conversation.h"

#include <algorithm>
#include <utility>

#include "server/api/constraints.h"
#include "text/chat_template.h"

namespace lockstep {
namespace {

constexpr size_t kMaxSchemaBytes = size_t{256} << 10;

Json content_json(const std::vector<std::string>& texts) {
  if (texts.size() <= 1) return texts.empty() ? std::string() : texts.front();
  Json parts = Json::array();
  for (const std::string& text : texts) {
    Json& part = parts.emplace_back();
    part["type"] = "text";
    part["text"] = text;
  }
  return parts;
}

Json message_json(const ClientChat::Message& message) {
  Json json;
  json["role"] = message.role;
  json["content"] = content_json(message.texts);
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

ToolChoice tool_choice(const ClientChat& conversation) {
  const auto refuse = [](const std::string& problem) { return ApiError(400, problem, "", "tool_choice"); };
  switch (conversation.tool_use) {
    case ClientChat::ToolUse::kNone:
      return {.mode = ToolChoice::Mode::kNone};
    case ClientChat::ToolUse::kRequired:
      if (conversation.tools.empty()) throw refuse("tool_choice requires a call, but there are no tools");
      return {.mode = ToolChoice::Mode::kRequired};
    case ClientChat::ToolUse::kNamed:
      if (std::none_of(conversation.tools.begin(), conversation.tools.end(),
                       [&](const auto& tool) { return tool.name == conversation.named_tool; })) {
        throw refuse(fmt::format("tool_choice names \"{}\", which is not in tools", conversation.named_tool));
      }
      return {.mode = ToolChoice::Mode::kNamed, .name = conversation.named_tool};
    default:
      return {};
  }
}

ChatPrompt render(const ApiCall& call, const ClientChat& conversation) {
  ChatRequest chat;
  for (const auto& message : conversation.messages) chat.messages.push_back(message_json(message));
  for (const auto& tool : conversation.tools) chat.tools.push_back(tool_json(tool));
  chat.tool_choice = tool_choice(conversation);
  chat.parallel_tool_calls = conversation.parallel_calls;
  if (!conversation.template_variables.members(256).empty()) chat.variables = conversation.template_variables.object();
  chat.reasoning_effort = conversation.effort;
  chat.add_generation_prompt = conversation.add_generation_prompt;
  chat.continue_final_message = conversation.continue_final_message;
  chat.now = call.stamp.created;
  return call.model.chat_template.render(chat);
}

}  // namespace

void ClientChat::keep_tools(const std::vector<std::string>& names) {
  std::erase_if(tools,
                [&](const Tool& tool) { return std::find(names.begin(), names.end(), tool.name) == names.end(); });
}

std::vector<std::string> read_texts(const Field& content) {
  if (content.is_string()) return {content.string()};
  if (content && !content.is_array()) content.refuse("must be a string or an array of text parts");
  std::vector<std::string> texts;
  for (const Field& part : content.items()) {
    if (part.is_string()) {
      texts.push_back(part.string());
      continue;
    }
    const std::string type = part["type"].string_or("text");
    if (type == "refusal") {
      texts.push_back(part["refusal"].string());
    } else if (type == "tool_reference") {
      texts.push_back(part["tool_name"].string());
    } else if (type.ends_with("text")) {
      texts.push_back(part["text"].string());
    } else {
      part.refuse(fmt::format("has type \"{}\", but this server reads text only", type.substr(0, 64)));
    }
  }
  return texts;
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
  return render(call, conversation).tokens;
}

Task chat_task(const ApiCall& call, const ClientChat& conversation, Request request) {
  const ServedModel& model = call.model;
  ChatPrompt prompt = render(call, conversation);
  request.prompt = std::move(prompt.tokens);
  validate(request, model.engine.vocabulary(), model.engine.context());  // before a grammar is compiled in vain
  request.checkpoint_hints = model.checkpoint_hints(request.prompt);

  std::shared_ptr<const Grammar> grammar = reply_grammar(model, conversation, prompt.reply_format);
  const int room = std::min(request.max_tokens, model.engine.context() - static_cast<int>(request.prompt.size()));
  if (conversation.reasoning_budget && *conversation.reasoning_budget < room - 1) {
    grammar = limit_reasoning(grammar, *conversation.reasoning_budget, model.tokenizer, prompt.reply_format);
  }
  set_grammar(call, grammar, request);

  Task task{.format = std::move(prompt.reply_format), .stream = call.body["stream"].boolean_or(false)};
  task.requests.push_back(std::move(request));
  return task;
}

}  // namespace lockstep
