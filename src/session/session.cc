#include "session/session.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/token_bans.h"
#include "session/fingerprint.h"
#include "text/reply/harmony.h"

namespace lockstep {
namespace {

LoadOptions load_options(const SessionOptions& options) {
  LoadOptions load = options.load;
  load.draft_head = uses_draft_head(options.engine.speculation);
  return load;
}

Request reporting_request(const SessionOptions& options, const ExecutorFacts& facts) {
  Request request{.processed_logprobs = options.processed_logprobs, .keep_sampling_mask = options.sampling_masks};
  if (!options.routed_experts) return request;
  if (facts.routing.expert_layers.empty()) fail<UsageError>("routed experts cannot be returned: the model has none");
  request.routed_experts_from = 0;
  return request;
}

}  // namespace

Tokenizer load_tokenizer(const Model& model) {
  return model.is_twin() ? Tokenizer::of_bytes(model.description.vocabulary) : Tokenizer::load(model.path);
}

Session::Session(const SessionOptions& options) : Session(find_model(options), options) {}

Session::Session(Model model, const SessionOptions& options)
    : tokenizer_(load_tokenizer(model)),
      chat_template_(tokenizer_, options.chat_template),
      adapters_(model, load_options(options), options.adapters),
      loaded_(std::move(model), options.backend, adapters_.load_options()),
      reporting_(reporting_request(options, loaded_.executor->facts())),
      fingerprint_of_([this, options](uint64_t hash) {
        return lockstep::fingerprint(hash, tokenizer_, options.chat_template, options.processed_logprobs);
      }),
      engine_(*loaded_.executor, loaded_.suit(options.engine), fingerprint_of_(loaded_.hash)) {}

Request Session::default_request() const {
  const GenerationDefaults& published = loaded_.model.generation;
  Request request = reporting_;
  published.sampling.apply(request.sampling);
  request.max_tokens = published.max_tokens.value_or(request.max_tokens);
  if (!published.suppressed_tokens.empty() || !published.bad_words.empty()) {
    request.bans = std::make_shared<TokenBans>(published.suppressed_tokens, published.bad_words);
  }

  std::vector<TokenId>& stops = request.stop_tokens;
  stops = tokenizer_.info().end_of_turn;
  stops.insert(stops.end(), published.stop_tokens.begin(), published.stop_tokens.end());
  std::sort(stops.begin(), stops.end());
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  return request;
}

std::vector<int> turn_boundaries(const Tokenizer& tokenizer, const std::vector<TokenId>& prompt) {
  std::vector<int> lengths;
  const std::optional<TokenId> message_end = tokenizer.find_added(harmony::kEnd);
  for (size_t index = 0; index < prompt.size(); ++index) {
    if (tokenizer.ends_turn(prompt[index]) || prompt[index] == message_end)
      lengths.push_back(static_cast<int>(index) + 1);
  }
  return lengths;
}

}  // namespace lockstep
