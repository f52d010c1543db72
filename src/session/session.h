#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "session/adapter_registry.h"
#include "session/image_prompts.h"
#include "session/loaded_model.h"
#include "session/weight_control.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace lockstep {

struct SessionOptions : ModelOptions {
  EngineOptions engine;       // its `speculation` decides `load.draft_head`
  std::string chat_template;  // Jinja source that replaces the model's own
  // What replies report. These become part of the default request.
  bool processed_logprobs = false;
  bool sampling_masks = false;
  bool routed_experts = false;
  std::vector<AdapterPath> adapters;  // --lora
};

// A twin gets one token per byte.
Tokenizer load_tokenizer(const Model& model);

// A model ready to serve: what the command line, the server and the libraries all start from.
class Session {
 public:
  explicit Session(const SessionOptions& options);
  // For a front that has opened the model already; `options.model` and `options.twin` are not read.
  Session(Model model, const SessionOptions& options);

  Engine& engine() { return engine_; }
  WeightControl& weights() { return weights_; }
  AdapterRegistry& adapters() { return adapters_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  const ChatTemplate& chat_template() const { return chat_template_; }
  const ImagePrompts& images() const { return images_; }
  const LoadedModel& loaded() const { return loaded_; }
  const std::string& name() const { return loaded_.model.name; }
  const std::string& fingerprint() const { return engine_.weights().fingerprint; }

  // A request with the publisher's sampling settings and every token that ends a turn, and no prompt yet.
  Request default_request() const;

 private:
  Tokenizer tokenizer_;
  ChatTemplate chat_template_;
  AdapterRegistry adapters_;
  LoadedModel loaded_;
  ImagePrompts images_{loaded_, tokenizer_};
  Request reporting_;                                    // sets only what replies report
  std::function<std::string(uint64_t)> fingerprint_of_;  // takes a result of model_hash()
  Engine engine_;
  WeightControl weights_{loaded_, engine_, fingerprint_of_};
};

// The lengths of `prompt` at which the next request of a conversation may branch off, for Request::checkpoint_hints.
std::vector<int> turn_boundaries(const Tokenizer& tokenizer, const std::vector<TokenId>& prompt);

}  // namespace lockstep
