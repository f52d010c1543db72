#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/confined_folder.h"
#include "engine/engine.h"
#include "session/session.h"
#include "text/chat_template.h"
#include "text/grammar.h"
#include "text/tokenizer.h"

namespace lockstep {

// Where requests may name images, besides holding them.
struct ImageAccess {
  std::vector<std::string> hosts;  // in lower case
  std::optional<ConfinedFolder> folder;
};

// How a model takes images; see ImagePrompts.
struct ImageInput {
  std::string obstacle = "this server reads text only";  // empty if it does take them
  std::function<void(std::span<const std::shared_ptr<const Image>>, int context, Request&)> expand;
};

// All that requests need of a loaded model. Tests put one together around a stand-in executor.
struct ServedModel {
  Engine& engine;
  Tokenizer tokenizer;
  const ChatTemplate& chat_template;
  std::string name;
  Request defaults;  // the publisher's sampling settings and the tokens that end a turn
  // Where clients may name weights and adapters. A server that has one answers the admin routes.
  std::optional<ConfinedFolder> weights_folder;
  Session* session = nullptr;  // that owns the weights; null for a stand-in
  Pooling pooling;
  int hidden = 0;  // the width of an embedding
  ImageInput images;
  ImageAccess image_access;
  GrammarCompiler grammars{tokenizer};

  // Of the weights that serve now.
  const std::string& fingerprint() const { return engine.weights().fingerprint; }
};

// An empty `name` takes the model's own.
inline ServedModel served_model(Session& session, const std::string& name = {}) {
  for (const NamedAdapter& one : session.adapters().list())
    refuse_base_name(one.name, name.empty() ? session.name() : name);
  return {.engine = session.engine(),
          .tokenizer = session.tokenizer(),
          .chat_template = session.chat_template(),
          .name = name.empty() ? session.name() : name,
          .defaults = session.default_request(),
          .session = &session,
          .pooling = session.loaded().model.pooling,
          .hidden = session.loaded().model.description.hidden,
          .images = {session.images().obstacle(), std::bind_front(&ImagePrompts::expand, &session.images())}};
}

}  // namespace lockstep
