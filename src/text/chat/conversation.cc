#include "text/chat/conversation.h"

#include <algorithm>
#include "base/error.h"
#include "base/field.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTools = 4096;

void check_message(const ClientMessage& message, size_t index) {
  if (!is_listed(message.role, "system developer user assistant tool")) {
    fail<UsageError>("messages[{}].role \"{:.64}\" is not supported; use system, developer, user, assistant or tool",
                     index, message.role);
  }
  if (!message.images.empty() && message.role != "user" && message.role != "tool") {
    fail<UsageError>("messages[{}] has an image, which only a user's message or a tool's result may", index);
  }
  for (const ToolCall& call : message.calls) {
    if (call.name.empty()) fail<UsageError>("messages[{}]: a tool call has no name", index);
  }
}

MarkedText marked_content(const ClientMessage& message) {
  MarkedText content;
  size_t begin = 0;
  for (const PlacedImage& image : message.images) {
    content.append(std::string_view(message.text).substr(begin, image.offset - begin), true);
    content.append(kImageMark);
    begin = image.offset;
  }
  content.append(std::string_view(message.text).substr(begin), true);
  return content;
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

std::vector<MarkedText> split_at_images(const MarkedText& content) {
  std::vector<MarkedText> texts;
  size_t begin = 0;
  for (size_t at = 0; (at = content.str().find(kImageMark, at)) != std::string::npos; at += kImageMark.size()) {
    if (content.touches_user_text(at, at + kImageMark.size())) continue;
    texts.push_back(content.slice(begin, at));
    begin = at + kImageMark.size();
  }
  texts.push_back(content.slice(begin, content.size()));
  return texts;
}

Json parse_call_arguments(std::string_view text) {
  if (trim(text).empty()) return Json::object();
  try {
    Json parsed = parse_json(text, "arguments");
    if (parsed.is_object()) return parsed;
  } catch (const Error&) {
    // Kept as text below.
  }
  return {{"arguments", text}};
}

std::vector<Message> mark_messages(const std::vector<ClientMessage>& messages) {
  if (messages.empty()) fail<UsageError>("'messages' must be a list of at least one message");
  std::vector<Message> marked;
  for (size_t i = 0; i < messages.size(); ++i) {
    const ClientMessage& message = messages[i];
    check_message(message, i);
    marked.push_back({.role = message.role == "developer" ? "system" : message.role,
                      .content = marked_content(message),
                      .reasoning = message.reasoning,
                      .calls = message.calls,
                      .call_id = message.call_id,
                      .name = message.name});
    if (marked.size() == 2 && marked[0].role == "system" && marked[1].role == "system") {
      append_paragraph(marked[0].content, marked[1].content);
      marked.pop_back();
    }
  }
  return marked;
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
