// The typed request that every front builds: HTTP, `batch`, `run` and the libraries.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "engine/request.h"
#include "generate/chat.h"
#include "generate/served_model.h"
#include "model/sampling_options.h"
#include "text/grammar.h"
#include "text/reply_format.h"
#include "text/reply_rules.h"
#include "text/stop_strings.h"

namespace lockstep {

// Text to continue as it stands. Control tokens in it are read as such.
struct TextPrompt {
  std::string text;
  bool add_special = true;  // such as BOS, where the tokenizer adds one
};

using Prompt = std::variant<TextPrompt, std::vector<TokenId>>;

// As in OpenAI's API, which the libraries follow.
inline constexpr int kDefaultCompletionTokens = 16;

// What is unset comes from the model's generation config.
struct GenerationRequest {
  // Whether prepare() compiles a schema or a grammar of the client's.
  bool needs_compiling() const {
    const Chat* chat = std::get_if<Chat>(&input);
    return response_format || (chat != nullptr && (chat->must_call() || !chat->strict_tools().empty()));
  }

  std::variant<std::vector<Prompt>, Chat> input;  // a list has at least one prompt, and each gets its own choices

  SamplingOverrides sampling;  // a top_k of -1 keeps all tokens, like 0
  LogitBiases logit_bias;
  std::optional<uint64_t> seed;  // unset: a random one
  int choices = 1;
  std::optional<GrammarSpec> response_format;  // what the reply must be once its reasoning has ended

  std::optional<int> max_tokens;  // -1: until the context is full
  std::vector<std::string> stop_strings;
  std::vector<TokenId> stop_tokens;  // beside the model's own
  bool ignore_eos = false;           // the model's own stop tokens end nothing

  bool skip_special = true;   // control tokens add nothing to the text
  bool include_stop = false;  // the text ends with the stop string or stop token that ended it

  int min_tokens = 0;  // no stop token or stop string ends a reply within this many
  std::optional<std::vector<TokenId>> allowed_tokens;
  std::vector<std::string> bad_words;  // banned as they are tokenized, with and without a space in front

  int top_logprobs = 0;
  bool score_prompt = false;
  std::optional<int> prompt_top_logprobs;  // replaces `top_logprobs` for the prompt's scores
  bool ranks = false;
  // A front that can show these two asks for them. It gets them if the model was loaded to return them.
  bool sampling_mask = false;              // only where top-k, top-p or min-p truncates
  std::optional<int> routed_experts_from;  // the first of the prompt's rows that is wanted
  // As in Request. pooling.h sets these two.
  bool keep_hidden = false;
  std::vector<TokenId> candidates;

  std::shared_ptr<const Adapter> adapter;  // null for the base model
  int tenant = 0;
  std::string tenant_id;   // stands for `tenant` in the prefix cache, which may outlive its number
  std::string cache_salt;  // requests share cached prefixes only if their tenants and their salts are equal
};

// A request that has been rendered, tokenized and checked, and whose grammar is compiled.
struct PreparedRequest {
  uint64_t seed() const { return prompts.front().seed; }
  int choices_per_prompt() const { return prompts.front().choices; }
  int sequences() const { return static_cast<int>(prompts.size()) * choices_per_prompt(); }

  std::vector<Request> prompts;  // what the engine gets for each; they differ in nothing but their tokens
  ReplyFormat format;
  StopStrings stop_strings;
  std::shared_ptr<const ReplyRules> rules;  // null for a free reply
  std::vector<TokenId> optional_stops;      // stop tokens that count only where the reply meets its rules
  bool include_stop = false;
};

// May take long, so a server calls it away from its streams. Throws UsageError or ContextOverflow, and Cancelled
// once a stop is requested.
PreparedRequest prepare(const ServedModel& model, const GenerationRequest& request, const std::stop_token& stop = {});

}  // namespace lockstep
