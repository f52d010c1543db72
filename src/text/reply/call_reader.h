#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/reply/reply_input.h"
#include "text/reply_format.h"

namespace lockstep {

// Reads what may be one tool call, from its opening marker on.
class CallReader {
 public:
  enum class Status : uint8_t { kNeedsMore, kComplete, kNotACall };

  explicit CallReader(const Json& tools) : tools_(tools) {}
  virtual ~CallReader() = default;

  // Consumes what fits the syntax. Once there is a name, the text is a call, and `json` gains pieces of its arguments.
  virtual Status read(ReplyInput& input, std::string& json) = 0;
  // Completes the arguments of a call that the reply left open.
  virtual void close(std::string& json) = 0;
  const std::string& name() const { return name_; }

 protected:
  static constexpr size_t kMaxWordBytes = 256;

  // Reads a name that ends before one of the bytes in `ends`, which the caller checks.
  static ReplyInput::Answer take_word(ReplyInput& input, std::string_view ends, std::string& word);
  // A tool that does not exist is still called if the call is marked unmistakably: the client can then tell the model.
  bool adopt_name(std::string_view name, bool is_marked);

  const Json& tools_;

 private:
  std::string name_;
};

// What a syntax looks like from outside a call.
struct CallMarkers {
  std::span<const std::string_view> openers;
  std::span<const std::string_view> closers;  // What may trail a call.
  bool bare_json = false;                     // A JSON object at the reply's start or after a call may be a call.
};

CallMarkers call_markers(ToolSyntax syntax);
// What ends a string that the syntax writes without escapes, and so cannot be part of one.
std::span<const std::string_view> value_enders(ToolSyntax syntax);
// Whether a control token with this text is part of a call in that syntax.
bool is_call_marker(std::string_view text, ToolSyntax syntax);
std::unique_ptr<CallReader> make_call_reader(const ReplyFormat& format);
// For the syntaxes that write each argument as bare text between tags.
std::unique_ptr<CallReader> make_tagged_arguments_reader(const ReplyFormat& format);

}  // namespace lockstep
