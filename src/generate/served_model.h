#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "text/grammar.h"
#include "text/tokenizer.h"

namespace lockstep {

class ChatTemplate;

// All that the APIs need of a loaded model. session_model.h makes one from a Session.
struct ServedModel {
  Engine& engine;
  Tokenizer tokenizer;
  const ChatTemplate& chat_template;
  std::string name;
  std::string fingerprint;
  Request defaults;  // the publisher's sampling settings and the tokens that end a turn
  std::function<std::vector<int>(const std::vector<TokenId>& prompt)> checkpoint_hints;
  GrammarCompiler grammars{tokenizer};
};

}  // namespace lockstep
