// What the files that define Llm's methods share.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "generate/generation.h"
#include "generate/options.h"
#include "lockstep/llm.h"

namespace lockstep {

struct Llm::State {
  explicit State(const SessionOptions& options) : session(options) {}

  Session session;
  const ServedModel served = served_model(session);
  Generator generator{served};
};

// Runs `action`, and reports the caller's mistakes as std::invalid_argument.
template <class Action>
auto with_public_errors(Action action) {
  try {
    return action();
  } catch (const UsageError& error) {
    throw std::invalid_argument(error.what());
  } catch (const ContextOverflow& error) {
    throw std::invalid_argument(error.what());
  }
}

// Null for an empty name. Throws std::invalid_argument unless such an adapter is loaded.
std::shared_ptr<const Adapter> find_lora(const Llm::State& llm, const std::string& name);

// Throws std::invalid_argument unless the text is a JSON object.
Json parse_request(std::string_view text);

}  // namespace lockstep
