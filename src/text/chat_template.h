#pragma once

#include <ctime>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace lockstep {

// A conversation in the shape of OpenAI's chat API. ChatTemplate adapts it to what the model's template accepts:
// `developer` roles, several or late system messages, content as text parts or null, `reasoning` for
// `reasoning_content`, and call arguments as JSON text, even broken.
struct ChatRequest {
  nlohmann::ordered_json messages = nlohmann::ordered_json::array();
  nlohmann::ordered_json tools;  // Null or [{"type": "function", "function": {"name", "description", "parameters"}}].
  bool parallel_tool_calls = true;
  nlohmann::ordered_json variables;  // Null or an object of further template variables, such as enable_thinking.
  std::string reasoning_effort;      // Empty, none, minimal, low, medium, high, xhigh or max.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // The reply continues the last message, which is the assistant's.
  std::optional<std::time_t> now;       // What strftime_now prints; the system clock if unset.
  std::optional<int> context;           // As in EncodeOptions.
};

struct ChatPrompt {
  std::string text;
  std::vector<TokenId> tokens;  // Control-token text in users' messages and tool results stays ordinary text.
  ReplyFormat reply_format;
};

// A model's chat template. Immutable, safe to share between threads and cheap to copy.
class ChatTemplate {
 public:
  // Uses `source` if given, else the model's own template, else ChatML. Throws Error if the template does not parse.
  explicit ChatTemplate(Tokenizer tokenizer, const std::string& source = {});

  // Throws UsageError for a malformed request, one that the template refuses, or one that exceeds a limit, and
  // ContextOverflow for one that is far too long.
  ChatPrompt render(const ChatRequest& request) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace lockstep
