#include "text/chat/conversation.h"

#include <algorithm>
#include "base/error.h"
#include "base/field.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTools = 4096;

std::string read_content(const Field& content) {
  if (!content || content.is_string()) return content.string_or("");
  if (!content.is_array()) fail("'content' must be a string or a list of parts");
  std::string text;
  for (const Field& part : content.items()) {
    if (part.is_string()) {
      text += part.string();
    } else if (const std::string type = part["type"].string_or("text"); type.ends_with("text") || type == "refusal") {
      text += part[type == "refusal" ? "refusal" : "text"].string_or("");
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

Message read_message(const Field& field) {
  Message message{.role = field["role"].string_or(""),
                  .content = MarkedText(read_content(field["content"]), true),
                  .reasoning = field["reasoning_content"].string_or(""),
                  .call_id = field["tool_call_id"].string_or(""),
                  .name = field["name"].string_or("")};
  if (message.role.empty()) fail("'role' is missing");
  if (message.role == "developer") message.role = "system";
  if (message.role == "function") message.role = "tool";
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].string_or("");
  for (const Field& call : field["tool_calls"].items()) {
    const Field function = call["function"].otherwise(call);
    message.calls.push_back(
        {call["id"].string_or(""), function["name"].string_or(""), read_arguments(function["arguments"].json())});
    if (message.calls.back().name.empty()) fail("a tool call has no name");
  }
  return message;
}

constexpr size_t kTurnMarkupBytes = 16;

size_t size_of(const Message& message) { return kTurnMarkupBytes + message.content.size() + message.reasoning.size(); }

Message cut_short(const Message& message, size_t bytes) {
  const std::string& text = message.content.str();
  if (text.size() <= bytes || (message.role != "user" && message.role != "tool")) return message;
  while (bytes > 0 && is_continuation_byte(text[bytes])) --bytes;
  return {.role = message.role,
          .content = message.content.slice(0, bytes),
          .call_id = message.call_id,
          .name = message.name};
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
      if (!messages[i].is_object()) fail("a message must be an object");
      read.push_back(read_message(Field(messages[i])));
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
  Json schemas = Json::object();
  for (const Field& tool : Field::at("tools", tools).items(kMaxTools)) {
    const Field function = tool["function"].otherwise(tool);
    if (function["name"].string_or("").empty()) tool.refuse("has no name");
    schemas[function["name"].string()] = function["parameters"] ? function["parameters"].object() : Json();
  }
  return schemas;
}

size_t size_in_bytes(const Conversation& conversation) {
  size_t bytes = 0;
  for (const Message& message : conversation.messages) bytes += size_of(message);
  return bytes;
}

Conversation excerpt_of(const Conversation& conversation, size_t bytes) {
  const std::vector<Message>& all = conversation.messages;
  const auto question = std::ranges::find(all, "user", &Message::role);
  const auto gap_begin = question == all.end() ? question : question + 1;
  auto gap_end = all.end();
  // With the same role after the gap as at its start, turns still alternate.
  for (size_t taken = 0; gap_end != gap_begin && (taken < bytes || gap_end->role != gap_begin->role);) {
    taken += size_of(*--gap_end);
  }
  Conversation excerpt{.tools = conversation.tools};
  for (auto message = all.begin(); message != gap_begin; ++message)
    excerpt.messages.push_back(cut_short(*message, bytes));
  for (auto message = gap_end; message != all.end(); ++message) excerpt.messages.push_back(cut_short(*message, bytes));
  return excerpt;
}

}  // namespace lockstep
