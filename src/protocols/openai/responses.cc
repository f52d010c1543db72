// POST /v1/responses and /v1/responses/input_tokens
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"
#include "protocols/chat_fields.h"
#include "protocols/json_writer.h"
#include "protocols/openai/responses_writer.h"
#include "protocols/openai/stored_responses.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

constexpr std::string_view kFreeformSchema =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})";
constexpr std::string_view kSearchTool = "tool_search";
constexpr std::string_view kReference = "item_reference";
constexpr int kMaxLoggedTools = 16;

class ResponseReader {
 public:
  ResponseReader(const ApiCall& call, GenerationRequest& request)
      : chat_(begin_chat(call, request)), earlier_(earlier_items(call)), format_(call.body["text"]["format"]) {
    const Field& body = call.body;
    read_tools(body["tools"]);
    chat_.parallel_tool_calls = body["parallel_tool_calls"].boolean_or(true);

    if (body["instructions"].is_set()) add_message("system", read_content(body["instructions"], Author::kClient));
    for (const Field& item : Field::at("previous_response_id", earlier_).items()) read_item(item);
    read_input(call, body["input"]);

    read_tool_choice(body["tool_choice"]);
    request.response_format = read_response_format(body, format_, format_);
    read_reasoning(body, chat_);
    if (effort_) chat_.reasoning_effort = read_effort(effort_);
    const Field context = body["reasoning"]["context"];
    if (context && context.one_of({"auto", "current_turn", "all_turns"}) == "current_turn") {
      clear_earlier_reasoning(chat_);
    }
  }

  Chat& chat() { return chat_; }
  const ClientTools& tools() const { return tools_; }
  // The request's own input as a list of items, none of which is a reference.
  std::string take_input() { return input_.finish(); }

 private:
  void read_input(const ApiCall& call, const Field& input) {
    const bool is_kept = is_stored(call);
    input_.array();
    if (input.is_string()) {
      add_message("user", input.string());
      if (is_kept) input_.object().field("role", "user").field("content", input.string());
      return;
    }
    if (input ? !input.is_array() || (!input.is_set() && earlier_.empty()) : earlier_.empty()) {
      input.refuse("must be a string or a list of items");
    }
    for (const Field& item : input.items()) {
      const bool refers = item["type"].string_or(item["role"] || !item["id"] ? "" : kReference) == kReference;
      const Json referenced = refers ? referenced_item(call, item) : Json();
      const Field whole = refers ? Field::at(item.path(), referenced) : item;
      read_item(whole);
      if (is_kept) input_.raw(whole.dump());
    }
  }

  // Returns the names under which the model knows them.
  std::vector<std::string> read_tools(const Field& list) {
    std::vector<std::string> names;
    for (const Field& tool : list.items(kMaxTools)) {
      if (tool["type"].string_or("") != "namespace") {
        read_tool(tool, "", "", names);
        continue;
      }
      // The namespace's description goes before that of its first tool.
      std::string preface = tool["description"].string_or("");
      const std::string& space = read_name(tool["name"]);
      for (const Field& inner : tool["tools"].items(kMaxTools))
        read_tool(inner, space, std::exchange(preface, {}), names);
    }
    return names;
  }

  void read_tool(const Field& tool, const std::string& space, const std::string& preface,
                 std::vector<std::string>& names) {
    const std::string type = tool["type"].string_or("function");
    if (type == "function" || type == "custom") {
      const auto kind = type == "custom" ? ClientTool::Kind::kCustom : ClientTool::Kind::kFunction;
      names.push_back(define_tool(tool, {read_name(tool["name"]), space, kind}, preface));
    } else if (type == kSearchTool && tool["execution"].string_or("server") == "client") {
      names.push_back(define_tool(tool, {type, space, ClientTool::Kind::kSearch}, preface));
    } else if (++skipped_tools_ <= kMaxLoggedTools) {
      log_warning("skipping a hosted tool of type {:.40}, which only OpenAI's service can run", type);
    }
  }

  // The model sees a tool's own name unless a tool of another namespace has taken it.
  std::string model_name(const std::string& name, const std::string& space) const {
    const auto holder = tools_.find(name);
    return holder == tools_.end() || holder->second.space == space ? name : fmt::format("{}__{}", space, name);
  }

  // The same for the tool that a call or a choice names. A client may leave the namespace out.
  std::string model_name(const Field& reference) const {
    const std::string& name = reference["name"].string();
    const std::string qualified = model_name(name, reference["namespace"].string_or(""));
    return tools_.contains(qualified) ? qualified : name;
  }

  std::string define_tool(const Field& field, const ClientTool& tool, const std::string& preface) {
    std::string name = model_name(tool.name, tool.space);
    tools_[name] = tool;
    std::string description = (preface.empty() ? "" : preface + "\n\n") + field["description"].string_or("");
    if (const Field grammar = field["format"]["definition"]) {
      description += "\n\nThe input must follow this grammar:\n" + grammar.string();
    }
    if (field["output_schema"]) description += "\n\nIt returns this JSON:\n" + read_schema(field["output_schema"]);
    static const Json kFreeform = parse_json(kFreeformSchema, "");
    const Field parameters = tool.kind == ClientTool::Kind::kCustom ? Field(kFreeform) : field["parameters"];
    add_tool(chat_, function_tool(name, description, parameters), is_called_directly(field), field);
    return name;
  }

  void read_tool_choice(const Field& choice) {
    if (!choice.is_object()) {
      chat_.tool_use = read_tool_use(choice);
    } else if (choice["type"].one_of({"function", "custom", "allowed_tools"}) != "allowed_tools") {
      chat_.tool_use = ToolUse::kNamed;
      chat_.named_tool = model_name(choice);
    } else {
      chat_.tool_use = read_tool_use(choice["mode"]);
      read_allowed_tools(choice["tools"]);
    }
  }

  void read_allowed_tools(const Field& list) {
    std::map<std::string, Field> allowed;
    for (const Field& entry : list.items(kMaxTools)) {
      const std::string type = entry["type"].string_or("function");
      if (type == "function" || type == "custom") allowed.emplace(model_name(entry), entry);
      if (type == kSearchTool && tools_.contains(type)) allowed.emplace(type, entry);
      if (type != "namespace") continue;
      const std::string& space = entry["name"].string();
      for (const auto& [name, tool] : tools_) {
        if (tool.space == space) allowed.emplace(name, entry);
      }
    }
    allow_only(chat_, allowed);
  }

  void add_message(std::string role, std::string text) {
    chat_.messages.push_back({.role = std::move(role), .text = std::move(text)});
  }

  // One turn's reasoning, text and calls are separate items here, and one message in templates.
  ClientMessage& assistant_turn() {
    auto& messages = chat_.messages;
    if (messages.empty() || messages.back().role != "assistant") add_message("assistant", {});
    return messages.back();
  }

  void add_call(const Field& item, std::string tool, Json arguments) {
    assistant_turn().calls.push_back({item["call_id"].string_or(""), std::move(tool), std::move(arguments)});
  }

  void add_result(const Field& item, std::string text) {
    add_message("tool", std::move(text));
    chat_.messages.back().call_id = item["call_id"].string_or("");
  }

  void read_message(const Field& item) {
    const std::string role = item["role"].one_of({"system", "developer", "user", "assistant"});
    if (role == "assistant") return append_content(assistant_turn().text, item["content"], Author::kClient);
    const Author author = author_of_next(chat_, role);
    add_message(role, {});
    append_content(chat_.messages.back(), item["content"], author, chat_);
  }

  void read_thoughts(const Field& parts) {
    std::string_view separator;
    for (const Field& part : parts.is_array() ? parts.items() : std::vector{parts}) {
      if (!part) continue;
      std::string& reasoning = assistant_turn().reasoning;
      append_content(reasoning.append(std::exchange(separator, "\n\n")), part, Author::kClient);
    }
  }

  // Codex passes on what one agent wrote to another as `encrypted_content`. Nothing here encrypts it.
  void read_agent_message(const Field& item) {
    std::string text;
    for (const Field& part : item["content"].items()) {
      append_content(text, part["encrypted_content"].otherwise(part), Author::kTool);
    }
    add_message("user", std::move(text));
  }

  void read_update(const Field& item) {
    for (const Field& change : {item["tools"], item["reasoning"]["experimental"]}) {
      if (change.is_set()) change.refuse("is not supported");
    }
    effort_ = item["reasoning"]["effort"].otherwise(effort_);
    format_ = item["text"]["format"].otherwise(format_);
  }

  void read_item(const Field& item) {
    const std::string type = item["type"].string_or("message");
    if (type == "message") {
      read_message(item);
    } else if (type == "reasoning") {
      read_thoughts(item["content"].is_set() ? item["content"] : item["summary"]);
    } else if (type == "function_call") {
      add_call(item, model_name(item), parse_call_arguments(item["arguments"].string_or("")));
    } else if (type == "custom_tool_call") {
      add_call(item, model_name(item), Json::object({{"input", item["input"].string()}}));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      add_result(item, {});
      append_content(chat_.messages.back(), item["output"], Author::kTool, chat_);
    } else if (type == "additional_tools") {
      read_tools(item["tools"]);
    } else if (type == "tool_search_call") {
      add_call(item, std::string(kSearchTool), parse_call_arguments(item["arguments"].dump()));
    } else if (type == "tool_search_output") {
      add_result(item, JsonWriter().object().list("found_tools", read_tools(item["tools"])).finish());
    } else if (type == "agent_message") {
      read_agent_message(item);
    } else if (type == "current_time_reminder") {
      add_message("developer", "The time is " + item["current_time"].string());
    } else if (type == "configuration_update") {
      read_update(item);
    } else if (type != "web_search_call") {  // A trace of a hosted tool, with no content of its own.
      item["type"].refuse("\"{:.64}\" is not supported", type);
    }
  }

  Chat& chat_;
  const Json earlier_;
  JsonWriter input_;
  ClientTools tools_;
  int skipped_tools_ = 0;
  Field format_;  // these two as the latest configuration_update has left them
  Field effort_;
};

bool truncate_if_asked(const ApiCall& call, const GenerationRequest& request, Chat& chat) {
  const Field truncation = call.body["truncation"];
  if (!truncation || truncation.one_of({"auto", "disabled"}) != "auto") return false;
  return drop_oldest_turns(call.model, chat, request.max_tokens.value_or(call.model.defaults.max_tokens));
}

}  // namespace

ApiAnswer create_response(const ApiCall& call) {
  const Field& body = call.body;
  refuse_unsupported(body, RequestKind::kResponse);
  for (const Field& extra : body["include"].items()) {
    if (extra.string() == "message.output_text.logprobs") extra.refuse("is not supported; use /v1/chat/completions");
  }
  GenerationRequest request = read_settings(call);
  ResponseReader reader(call, request);
  const bool is_truncated = truncate_if_asked(call, request, reader.chat());

  const auto make_writer = [tools = reader.tools(), input = reader.take_input()](const PlannedReply& plan,
                                                                                 const PreparedRequest& prepared) {
    return make_responses_writer(plan.call, prepared, tools, input);
  };
  return PlannedReply{call, std::move(request), make_writer, is_truncated};
}

ApiAnswer count_response_tokens(const ApiCall& call) {
  refuse_unsupported(call.body, RequestKind::kResponse);
  GenerationRequest request = read_settings(call);
  ResponseReader reader(call, request);
  truncate_if_asked(call, request, reader.chat());
  const size_t count = render_chat(call.model, reader.chat()).tokens.size();
  return JsonWriter().object().field("object", "response.input_tokens").field("input_tokens", count).finish();
}

}  // namespace lockstep
