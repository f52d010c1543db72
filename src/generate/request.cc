#include "generate/request.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/field.h"
#include "base/random.h"
#include "engine/token_bans.h"
#include "generate/endings.h"
#include "session/session.h"
#include "text/grammar.h"

namespace lockstep {
namespace {

using SharedGrammar = std::shared_ptr<const Grammar>;

constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;

// A word has other tokens at the start of a text than after a space.
std::shared_ptr<const TokenBans> ban_words(const ServedModel& model, const std::vector<std::string>& words) {
  if (words.empty()) return nullptr;
  if (words.size() > kMaxBadWords)
    throw InvalidField(fmt::format("bad_words has over {} words", kMaxBadWords), "bad_words");
  std::vector<TokenId> tokens;
  std::vector<std::vector<TokenId>> sequences;
  for (const std::string& word : words) {
    if (word.empty() || word.size() > kMaxBadWordBytes) {
      throw InvalidField(fmt::format("each of bad_words must have from 1 to {} bytes", kMaxBadWordBytes), "bad_words");
    }
    const size_t start = word.find_first_not_of(' ');
    const std::string bare = start == std::string::npos ? word : word.substr(start);
    for (const std::string& form : {bare, " " + bare}) {
      std::vector<TokenId> ids = model.tokenizer.encode(form, {.add_special = false});
      if (ids.empty() || std::ranges::max(ids) >= model.engine.vocabulary()) continue;
      if (ids.size() == 1) {
        tokens.push_back(ids.front());
      } else {
        sequences.push_back(std::move(ids));
      }
    }
  }
  return std::make_shared<const TokenBans>(std::move(tokens), std::move(sequences));
}

// Each once, since the engine's thread goes through them for every choice.
std::shared_ptr<const std::vector<TokenId>> distinct(std::vector<TokenId> tokens) {
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return std::make_shared<const std::vector<TokenId>>(std::move(tokens));
}

void resolve_outputs(const GenerationRequest& request, Request& resolved) {
  resolved.top_logprobs = request.top_logprobs;
  resolved.score_prompt = request.score_prompt;
  resolved.keep_hidden = request.keep_hidden;
  resolved.candidates = request.candidates;
  resolved.prompt_top_logprobs = request.prompt_top_logprobs;
  resolved.keep_ranks = request.ranks;
  const SamplingSettings& sampling = resolved.sampling;
  const bool truncates = sampling.temperature > 0 && (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0);
  resolved.keep_sampling_mask &= request.sampling_mask && truncates;
  if (resolved.routed_experts_from) resolved.routed_experts_from = request.routed_experts_from;
}

// The request's settings laid over the model's defaults, with no prompt yet.
Request resolve_settings(const ServedModel& model, const GenerationRequest& request) {
  Request resolved = model.defaults;
  request.sampling.apply(resolved.sampling);
  int& top_k = resolved.sampling.top_k;
  top_k = top_k == -1 ? 0 : std::min(top_k, model.engine.vocabulary());
  resolved.sampling.logit_bias = request.logit_bias;
  resolved.seed = request.seed ? *request.seed : random_seed();
  resolved.choices = request.choices;

  resolved.max_tokens = request.max_tokens.value_or(resolved.max_tokens);
  if (resolved.max_tokens == -1) resolved.max_tokens = std::numeric_limits<int>::max();
  if (request.ignore_eos) resolved.stop_tokens.clear();
  resolved.stop_tokens.insert(resolved.stop_tokens.end(), request.stop_tokens.begin(), request.stop_tokens.end());

  resolved.min_tokens = request.min_tokens;
  if (request.allowed_tokens) resolved.allowed_tokens = distinct(*request.allowed_tokens);
  resolved.bad_words = ban_words(model, request.bad_words);

  resolve_outputs(request, resolved);
  resolved.adapter = request.adapter;
  resolved.tenant = request.tenant;
  resolved.cache_salt = fmt::format(
      "{}:{}", request.tenant_id.empty() ? std::to_string(request.tenant) : request.tenant_id, request.cache_salt);
  return resolved;
}

void constrain(Request& request, const SharedGrammar& grammar) {
  if (grammar) request.make_constraint = [grammar] { return grammar->start(); };
}

// A finished grammar allows nothing but the end of the turn.
void refuse_ignore_eos(const GenerationRequest& request) {
  if (!request.ignore_eos) return;
  throw InvalidField("ignore_eos cannot be combined with a response format, a required call or a thinking budget",
                     "ignore_eos");
}

std::vector<TokenId> prompt_tokens(const ServedModel& model, const Prompt& prompt) {
  const auto* text = std::get_if<TextPrompt>(&prompt);
  if (text == nullptr) return std::get<std::vector<TokenId>>(prompt);
  std::vector<TokenId> tokens =
      model.tokenizer.encode(text->text, {.add_special = text->add_special, .context = model.engine.context()});
  // An empty prompt asks for the start of a new document.
  const TokenizerInfo& info = model.tokenizer.info();
  if (const auto start = info.bos ? info.bos : info.eos; tokens.empty() && start) tokens.push_back(*start);
  return tokens;
}

PreparedRequest prepare_input(const ServedModel& model, const GenerationRequest& request,
                              const std::vector<Prompt>& prompts, const std::stop_token& stop) {
  Request resolved = resolve_settings(model, request);
  if (request.response_format) {
    refuse_ignore_eos(request);
    constrain(resolved, model.grammars.compile(*request.response_format, {}, stop));
  }
  PreparedRequest prepared;
  for (const Prompt& prompt : prompts) {
    Request& each = prepared.prompts.emplace_back(resolved);
    each.prompt = prompt_tokens(model, prompt);
    model.engine.validate(each);
  }
  return prepared;
}

// Leaves only the callable tools in `format`, and says whether there are others.
bool withhold_tools(const Chat& chat, ReplyFormat& format) {
  const std::vector<std::string> callable = chat.callable_tools();
  if (callable.size() == chat.tool_index.size()) return false;
  Json schemas = Json::object();
  for (const std::string& name : callable) schemas[name] = format.tools->at(name);
  format.tools = callable.empty() ? nullptr : std::make_shared<const Json>(std::move(schemas));
  return true;
}

PreparedRequest prepare_input(const ServedModel& model, const GenerationRequest& request, const Chat& chat,
                              const std::stop_token& stop) {
  const int context = model.engine.context();
  ChatInput prompt = render_chat(model, chat, context);
  PreparedRequest prepared{.format = std::move(prompt.reply_format)};
  Request& resolved = prepared.prompts.emplace_back(resolve_settings(model, request));
  resolved.prompt = std::move(prompt.tokens);
  resolved.spans = std::move(prompt.spans);
  model.engine.validate(resolved);  // before a grammar is compiled in vain
  resolved.checkpoint_hints = turn_boundaries(model.tokenizer, resolved.prompt);

  const bool withholds = withhold_tools(chat, prepared.format);
  const std::optional<GrammarSpec> spec =
      chat.must_call() ? GrammarSpec{.kind = GrammarSpec::Kind::kToolCall, .tool_name = chat.named_tool}
                       : request.response_format;
  SharedGrammar guard;
  // Without a guard, a model whose reasoning was closed for it could open the channel again.
  const bool guards_budget = prepared.format.has_channels && chat.reasoning_budget;
  if (!spec && (withholds || guards_budget || !prepared.format.strict_tools.empty())) {
    guard = model.grammars.guard_calls(prepared.format, withholds, stop);
  }
  if (!prepared.format.tools) prepared.format.tool_syntax = ToolSyntax::kNone;
  SharedGrammar grammar = spec ? model.grammars.compile(*spec, prepared.format, stop) : nullptr;
  const int room = std::min(resolved.max_tokens, context - static_cast<int>(resolved.prompt.size()));
  if (chat.reasoning_budget && *chat.reasoning_budget < room - 1) {
    grammar = limit_reasoning(grammar ? grammar : guard, *chat.reasoning_budget, model.tokenizer, prepared.format);
  }
  if (grammar) refuse_ignore_eos(request);
  constrain(resolved, grammar ? grammar : guard);
  return prepared;
}

}  // namespace

PreparedRequest prepare(const ServedModel& model, const GenerationRequest& request, const std::stop_token& stop) {
  if (!request.keep_hidden) model.pooling.require_lm_head();
  PreparedRequest prepared =
      std::visit([&](const auto& input) { return prepare_input(model, request, input, stop); }, request.input);
  prepared.format.shows_control_tokens = !request.skip_special;
  set_endings(model, request, prepared, stop);
  return prepared;
}

}  // namespace lockstep
