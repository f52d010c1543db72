#pragma once

#include <string>

#include "engine/engine.h"
#include "session/session.h"
#include "text/chat_template.h"
#include "text/grammar.h"
#include "text/tokenizer.h"

namespace lockstep {

// All that requests need of a loaded model. Tests put one together around a stand-in executor.
struct ServedModel {
  Engine& engine;
  Tokenizer tokenizer;
  const ChatTemplate& chat_template;
  std::string name;
  std::string fingerprint;
  Request defaults;  // the publisher's sampling settings and the tokens that end a turn
  GrammarCompiler grammars{tokenizer};
};

// An empty `name` takes the model's own.
inline ServedModel served_model(Session& session, const std::string& name = {}) {
  return {.engine = session.engine(),
          .tokenizer = session.tokenizer(),
          .chat_template = session.chat_template(),
          .name = name.empty() ? session.name() : name,
          .fingerprint = session.fingerprint(),
          .defaults = session.default_request()};
}

}  // namespace lockstep
