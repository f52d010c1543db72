#pragma once

#include <ctime>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/conversation.h"
#include "text/reply_format.h"
#include "text/tokenizer.h"

namespace lockstep {

// A conversation as its client sent it. ChatTemplate adapts it to what the model's template accepts.
struct ChatRequest {
  std::vector<ClientMessage> messages;
  Json tools;  // Null or [{"type": "function", "function": {"name", "description", "parameters"}}].
  bool parallel_tool_calls = true;
  Json variables;                // Null or an object of further template variables, such as enable_thinking.
  std::string reasoning_effort;  // Empty, none, minimal, low, medium, high, xhigh or max.
  bool asks_to_think = false;    // Even of a template that does not think by default. The effort "none" overrides it.
  bool add_generation_prompt = true;
  bool continue_final_message = false;  // The reply continues the last message, which is the assistant's.
  std::optional<std::time_t> now;       // What strftime_now prints; the system clock if unset.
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
  // ContextOverflow for one that is far longer than `context`.
  ChatPrompt render(const ChatRequest& request, std::optional<int> context = std::nullopt) const;

  // Whether it is a reranker's, which reads messages with the roles `query` and `document`.
  bool takes_pairs() const;
  // An instruction that is not empty is the system message, and the variable `instruction`.
  std::vector<TokenId> render_pair(const std::string& instruction, const std::string& query,
                                   const std::string& document, std::optional<int> context) const;

 private:
  struct StudiedTemplate;

  Tokenizer tokenizer_;
  std::shared_ptr<const StudiedTemplate> standard_;
  std::shared_ptr<const StudiedTemplate> for_tools_;  // The same, unless the model has a second template.
};

}  // namespace lockstep
