#pragma once

#include <ctime>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "text/jinja/template.h"
#include "text/tokenizer.h"

namespace lockstep {

struct Conversation;

// Runs a chat template with the variables that transformers gives it.
class PromptRenderer {
 public:
  struct Options {
    const Json* variables = nullptr;  // An object that adds to the standard variables or replaces them.
    bool arguments_as_text = false;
    std::time_t now = 0;
    jinja::Limits limits;
    bool content_as_parts = false;  // Even where it has no image.
    const char* reasoning_key = "reasoning_content";
  };

  // `tokenizer` supplies bos_token and the like, and may be null.
  PromptRenderer(std::string_view source, const Tokenizer* tokenizer);

  // With a conversation, the variables' strings count as users' text, and they cannot replace the messages or tools.
  MarkedText render(const Options& options, const Conversation* conversation = nullptr) const;

 private:
  jinja::Template template_;
  std::vector<std::pair<std::string, std::string>> special_tokens_;
};

}  // namespace lockstep
