#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include <cstddef>
#include "base/json.h"
#include "text/marked_text.h"

namespace lockstep {

struct ToolCall {
  std::string id;
  std::string name;
  Json arguments;  // An object.
};

struct Message {
  std::string role;
  MarkedText content;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::string call_id;  // Of the call that a tool message answers.
  std::string name;
};

struct Conversation {
  std::vector<Message> messages;
  Json tools;  // Null or a list that is not empty.
};

// Reads messages in the shape of OpenAI's chat API, or throws a UsageError that names the faulty one. Leading system
// and developer messages become one. All content is marked as users' text.
std::vector<Message> read_messages(const Json& messages);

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
