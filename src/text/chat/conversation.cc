#include "text/chat/conversation.h"

#include "base/error.h"
#include "base/strings.h"
#include "text/json_fields.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTools = 4096;

std::string read_content(const Json& content) {
  if (content.is_null()) return "";
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) fail("'content' must be a string or a list of parts");
  std::string text;
  for (const Json& part : content) {
    const std::string type = json_text(part, "type", "text");
    if (part.is_string()) {
      text += part.get_ref<const std::string&>();
    } else if (type.ends_with("text") || type == "refusal") {
      text += json_text(part, type == "refusal" ? "refusal" : "text");
    } else {
      fail("a content part of type '{:.40}' is not supported; only text is", type);
    }
  }
  return text;
}

// Clients replay calls that were cut off, and templates need an object.
Json read_arguments(const Json& arguments) {
  if (arguments.is_object()) return arguments;
  if (arguments.is_null() || (arguments.is_string() && trim(arguments.get_ref<const std::string&>()).empty())) {
    return Json::object();
  }
  try {
    if (arguments.is_string()) {
      Json parsed = parse_json(arguments.get_ref<const std::string&>(), "arguments");
      if (parsed.is_object()) return parsed;
    }
  } catch (const Error&) {
    // Kept as text below.
  }
  return {{"arguments", arguments}};
}

const Json& function_of(const Json& entry) {
  return entry.contains("function") ? json_field(entry, "function") : entry;
}

Message read_message(const Json& json) {
  Message message{.role = json_text(json, "role"),
                  .content = MarkedText(read_content(json_field(json, "content")), true),
                  .reasoning = json_text(json, "reasoning_content"),
                  .call_id = json_text(json, "tool_call_id"),
                  .name = json_text(json, "name")};
  if (message.role.empty()) fail("'role' is missing");
  if (message.role == "developer") message.role = "system";
  if (message.role == "function") message.role = "tool";
  if (message.reasoning.empty()) message.reasoning = json_text(json, "reasoning");
  const Json& calls = json_field(json, "tool_calls");
  if (!calls.is_null() && !calls.is_array()) fail("'tool_calls' must be a list");
  for (const Json& call : calls) {
    const Json& function = function_of(call);
    message.calls.push_back(
        {json_text(call, "id"), json_text(function, "name"), read_arguments(json_field(function, "arguments"))});
    if (message.calls.back().name.empty()) fail("a tool call has no name");
  }
  return message;
}

}  // namespace

void append_paragraph(MarkedText& text, const MarkedText& paragraph) {
  if (text.size() > 0 && paragraph.size() > 0) text.append("\n\n", true);
  text.append(paragraph);
}

std::vector<Message> read_messages(const Json& messages) {
  if (!messages.is_array() || messages.empty()) fail<UsageError>("'messages' must be a list of at least one message");
  std::vector<Message> read;
  for (size_t i = 0; i < messages.size(); ++i) {
    try {
      read.push_back(read_message(messages[i]));
    } catch (const Error& error) {
      fail<UsageError>("messages[{}]: {}", i, error.what());
    }
    if (read.size() == 2 && read[0].role == "system" && read[1].role == "system") {
      append_paragraph(read[0].content, read[1].content);
      read.pop_back();
    }
  }
  return read;
}

Json read_tool_schemas(const Json& tools) {
  if (!tools.is_null() && !tools.is_array()) fail<UsageError>("'tools' must be a list");
  if (tools.size() > kMaxTools) fail<UsageError>("there are more than {} tools", kMaxTools);
  Json schemas = Json::object();
  for (size_t i = 0; i < tools.size(); ++i) {
    const Json& name = json_field(function_of(tools[i]), "name");
    const Json& parameters = json_field(function_of(tools[i]), "parameters");
    if (!name.is_string() || name.get_ref<const std::string&>().empty()) fail<UsageError>("tools[{}] has no name", i);
    if (!parameters.is_null() && !parameters.is_object())
      fail<UsageError>("tools[{}]: 'parameters' must be an object", i);
    schemas[name.get<std::string>()] = parameters;
  }
  return schemas;
}

}  // namespace lockstep
