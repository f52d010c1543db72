// POST /v1/responses
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "server/api/conversation.h"
#include "server/api/json_writer.h"
#include "server/api/responses_writer.h"
#include "server/api/settings.h"

namespace lockstep {
namespace {

constexpr std::string_view kFreeformSchema =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})";

class ResponseReader {
 public:
  explicit ResponseReader(const Field& body) {
    for (const Field& tool : body["tools"].items(kMaxTools)) read_tool(tool, "");
    read_tool_choice(body["tool_choice"]);
    conversation_.parallel_calls = body["parallel_tool_calls"].boolean_or(true);

    if (body["instructions"].is_set()) add_message("system", read_texts(body["instructions"]));
    const Field input = body["input"];
    if (!input.is_string() && !(input.is_array() && input.is_set()))
      input.refuse("must be a string or a list of items");
    if (input.is_string()) add_message("user", {input.string()});
    for (const Field& item : input.is_string() ? std::vector<Field>() : input.items()) read_item(item);

    const Field format = body["text"]["format"];
    read_reply_format(format, format, conversation_);
    conversation_.effort = read_effort(body["reasoning"]["effort"]);
    conversation_.template_variables = body["chat_template_kwargs"];
  }

  const ClientChat& conversation() const { return conversation_; }
  const ClientTools& tools() const { return tools_; }

 private:
  void read_tool(const Field& tool, const std::string& space) {
    const std::string type = tool["type"].string_or("function");
    if (type == "namespace" && space.empty()) {
      for (const Field& inner : tool["tools"].items(kMaxTools)) read_tool(inner, tool["name"].string());
    } else if (type == "function" || type == "custom") {
      add_tool(tool, {.name = tool["name"].string(), .space = space, .freeform = type == "custom"});
    } else {
      log_warning("skipping a hosted tool of type {:.40}, which only OpenAI's service can run", type);
    }
  }

  void add_tool(const Field& field, const ClientTool& tool) {
    // The model sees a tool's own name unless an earlier tool has taken it.
    const std::string name = tools_.contains(tool.name) ? fmt::format("{}__{}", tool.space, tool.name) : tool.name;
    if (!tools_.emplace(name, tool).second) field["name"].refuse("is given to more than one tool");
    if (tools_.size() > kMaxTools) field.refuse(fmt::format("is beyond the limit of {} tools", kMaxTools));
    std::string description = field["description"].string_or("");
    if (const Field grammar = field["format"]["definition"]) {
      description += "\n\nThe input must follow this grammar:\n" + grammar.string();
    }
    conversation_.tools.push_back(
        {.name = name,
         .description = description,
         .schema = tool.freeform ? std::string(kFreeformSchema) : read_schema(field["parameters"])});
  }

  // The name under which the model knows the tool that a call or a choice names.
  std::string model_name(const Field& reference) const {
    const std::string& name = reference["name"].string();
    const std::string qualified = fmt::format("{}__{}", reference["namespace"].string_or(""), name);
    return tools_.contains(qualified) ? qualified : name;
  }

  void read_tool_choice(const Field& choice) {
    if (!choice.is_object()) {
      conversation_.tool_use = read_tool_use(choice);
    } else if (choice["type"].one_of({"function", "custom", "allowed_tools"}) != "allowed_tools") {
      conversation_.tool_use = ClientChat::ToolUse::kNamed;
      conversation_.named_tool = model_name(choice);
    } else {
      conversation_.tool_use = read_tool_use(choice["mode"]);
      std::vector<std::string> allowed;
      for (const Field& tool : choice["tools"].items(kMaxTools)) {
        if (tool["name"]) allowed.push_back(model_name(tool));
      }
      conversation_.keep_tools(allowed);
    }
  }

  void add_message(std::string role, std::vector<std::string> texts) {
    conversation_.messages.push_back({.role = std::move(role), .texts = std::move(texts)});
  }

  // One turn's reasoning, text and calls are separate items here, and one message in templates.
  ClientChat::Message& assistant_turn() {
    auto& messages = conversation_.messages;
    if (messages.empty() || messages.back().role != "assistant") add_message("assistant", {});
    return messages.back();
  }

  void read_item(const Field& item) {
    const std::string type = item["type"].string_or("message");
    if (type == "message") {
      const std::string role = item["role"].one_of({"system", "developer", "user", "assistant"});
      if (role != "assistant") return add_message(role, read_texts(item["content"]));
      for (std::string& text : read_texts(item["content"])) assistant_turn().texts.push_back(std::move(text));
    } else if (type == "reasoning") {
      const auto texts = read_texts(item["content"].is_set() ? item["content"] : item["summary"]);
      if (!texts.empty()) assistant_turn().reasoning += join(texts, "\n\n");
    } else if (type == "function_call" || type == "custom_tool_call") {
      std::string arguments = type == "function_call"
                                  ? item["arguments"].string_or("{}")
                                  : JsonWriter().object().field("input", item["input"].string()).finish();
      assistant_turn().calls.push_back({item["call_id"].string_or(""), model_name(item), std::move(arguments)});
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      add_message("tool", read_texts(item["output"]));
      conversation_.messages.back().call_id = item["call_id"].string_or("");
    } else if (type == "item_reference") {
      item.refuse("refers to a stored item, but this server stores none: send the item itself (store: false)");
    } else if (type != "web_search_call") {  // A trace of a hosted tool, with no content of its own.
      item["type"].refuse(fmt::format("\"{:.64}\" is not supported", type));
    }
  }

  ClientChat conversation_;
  ClientTools tools_;
};

}  // namespace

ApiAnswer create_response(const ApiCall& call) {
  const Field& body = call.body;
  for (const std::string_view name : {"previous_response_id", "conversation"}) {
    if (body[name].is_set()) body[name].refuse("is not supported, as no response is stored: send the whole input");
  }
  refuse_unsupported(body, {"background", "prompt", "top_logprobs"});
  for (const Field& extra : body["include"].items()) {
    if (extra.string() == "message.output_text.logprobs") extra.refuse("is not supported; use /v1/chat/completions");
  }
  const ResponseReader reader(body);
  Request request = read_settings(call);
  request.max_tokens = body["max_output_tokens"].count_or(request.max_tokens);
  Task task = chat_task(call, reader.conversation(), std::move(request));
  task.stop_strings = read_stop_strings(body["stop"]);
  task.writer = make_responses_writer(call, task, reader.tools());
  return task;
}

}  // namespace lockstep
