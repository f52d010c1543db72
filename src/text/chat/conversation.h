#pragma once

#include <cstddef>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/image.h"
#include "base/json.h"
#include "text/marked_text.h"

namespace lockstep {

struct ToolCall {
  std::string id;
  std::string name;
  Json arguments;  // An object.
};

// Clients replay calls that were cut off, and templates need an object: text that is none goes under "arguments".
Json parse_call_arguments(std::string_view text);

struct PlacedImage {
  size_t offset = 0;  // in its message's text
  std::shared_ptr<const ImageSource> source;
};

// A message as its client sent it, in whichever API.
struct ClientMessage {
  std::string role;  // system, developer, user, assistant or tool
  std::string text;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::string call_id;  // Of the call that a tool message answers.
  std::string name;
  std::vector<PlacedImage> images;  // In order.
};

// The copy that is adapted to a template. Its content also holds markup of ours, which is marked apart from users'
// text.
struct Message {
  std::string role;
  MarkedText content;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::string call_id;
  std::string name;
};

// Stands for an image in a Message's content, where it is not users' text. It is a noncharacter.
inline constexpr std::string_view kImageMark = "\uFDD2";

// The texts before, between and after its images.
std::vector<MarkedText> split_at_images(const MarkedText& content);

struct Conversation {
  std::vector<Message> messages;
  Json tools;  // Null or a list that is not empty.
};

// Marks all content as users' text, and joins the leading system and developer messages into one. Throws a UsageError
// that names a faulty message.
std::vector<Message> mark_messages(const std::vector<ClientMessage>& messages);

// An object from each tool's name to its parameter schema. Throws a UsageError for a malformed list.
Json read_tool_schemas(const Json& tools);

// Joins two texts with a blank line, unless one is empty.
void append_paragraph(MarkedText& text, const MarkedText& paragraph);

// Roughly the size of the conversation's prompt.
size_t size_in_bytes(const Conversation& conversation);

// A smaller conversation whose prompt is no longer than that of the whole: the messages up to the first question, and
// about `bytes` of the last ones. Only users' and tools' texts are cut short, since templates look into the others
// for what to leave out.
Conversation excerpt_of(const Conversation& conversation, size_t bytes);

}  // namespace lockstep
