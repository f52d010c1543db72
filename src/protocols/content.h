#pragma once

#include <cstdint>
#include <string>

#include "base/field.h"
#include "generate/chat.h"

// The content parts of all three chat APIs, as the text and images that the model reads.
namespace lockstep {

// What the model cannot read is refused in a user's message, which can be sent again without it. A tool's result stays
// in the history, so refusing it would end the conversation for good: a note to the model takes the part's place.
enum class Author : uint8_t { kClient, kTool };

// `content` is absent, a string, one part or a list of parts.
void append_content(std::string& text, const Field& content, Author author);
// The same, with images if the model takes them.
void append_content(ClientMessage& message, const Field& content, Author author, const Chat& chat);

inline std::string read_content(const Field& content, Author author) {
  std::string text;
  append_content(text, content, author);
  return text;
}

}  // namespace lockstep
