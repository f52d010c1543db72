#pragma once

#include <cstdint>
#include <string>

#include "base/field.h"

// The content parts of all three chat APIs, as the text that the model reads.
namespace lockstep {

// A user's image is refused, since the user can send the message again without it. A tool's result stays in the
// history, so refusing it would end the conversation for good: a note to the model takes the image's place.
enum class Author : uint8_t { kClient, kTool };

// `content` is absent, a string, one part or a list of parts.
void append_content(std::string& text, const Field& content, Author author);

inline std::string read_content(const Field& content, Author author) {
  std::string text;
  append_content(text, content, author);
  return text;
}

}  // namespace lockstep
