#pragma once

#include "generate/served_model.h"
#include "session/session.h"

namespace lockstep {

// Inline, so that the server library links no back end. An empty `name` takes the model's own.
inline ServedModel served_model(Session& session, const std::string& name = {}) {
  return {
      .engine = session.engine(),
      .tokenizer = session.tokenizer(),
      .chat_template = session.chat_template(),
      .name = name.empty() ? session.name() : name,
      .fingerprint = session.fingerprint(),
      .defaults = session.default_request(),
      .checkpoint_hints = [&session](const auto& prompt) { return turn_boundaries(session.tokenizer(), prompt); },
  };
}

}  // namespace lockstep
