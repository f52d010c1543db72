#pragma once

#include <cstdint>
#include <string>

#include "base/field.h"

// The content parts of all three chat APIs, as the text that the model reads.
namespace lockstep {

// A user can take an image back. What a tool returned stays in the history, where a refusal would end the
// conversation for good: the model is told that something was left out instead.
enum class Author : uint8_t { kClient, kTool };

// `content` is absent, a string, one part or a list of parts.
void append_content(std::string& text, const Field& content, Author author);

inline std::string read_content(const Field& content, Author author) {
  std::string text;
  append_content(text, content, author);
  return text;
}

}  // namespace lockstep
