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
  };

  // `tokenizer` supplies bos_token and the like, and may be null.
  PromptRenderer(std::string_view source, const Tokenizer* tokenizer);

  // From the variables alone.
  MarkedText render(const Options& options) const { return run(nullptr, options); }
  // The variables' strings count as users' text, and they cannot replace the messages or tools.
  MarkedText render(const Conversation& conversation, const Options& options) const {
    return run(&conversation, options);
  }

 private:
  MarkedText run(const Conversation* conversation, const Options& options) const;

  jinja::Template template_;
  std::vector<std::pair<std::string, std::string>> special_tokens_;
};

}  // namespace lockstep
