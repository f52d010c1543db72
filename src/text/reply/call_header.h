#pragma once

#include <cstdint>
#include <string>

#include "text/reply/reply_input.h"
#include "text/reply/tool_catalog.h"
#include "text/reply_format.h"

namespace lockstep {

// All of a call that comes before its arguments: fences, opening tags and the tool's name.
struct CallHeader {
  // What follows the header.
  enum class Body : uint8_t {
    kNone,
    kMembers,   // the inside of an object, whose opening `bracket` the header has taken
    kEnvelope,  // the value of "arguments" in {"name": ..., "arguments": ...}, and the rest of that object
    kQwenTags,
    kGlmTags,
  };

  std::string name;  // Empty if the envelope has its arguments first.
  Body body = Body::kNone;
  char bracket = '{';
  size_t size = 0;
  bool is_marked = false;   // It has a tag that means nothing but a call.
  bool has_opener = false;  // It has an opening marker of the model's own syntax.
  bool is_fenced = false;
};

// Whether a call begins at `offset`, in any family's syntax: models slip into each other's. Consumes nothing.
ReplyInput::Answer read_call_header(const ReplyInput& input, size_t offset, ToolSyntax syntax, ToolCatalog& tools,
                                    CallHeader& header);

// The name in the rest of an envelope whose arguments came first. `members` is a JSON object.
std::string name_in_envelope(std::string_view members);

}  // namespace lockstep
