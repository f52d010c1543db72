#include "lockstep/llm.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "base/log.h"
#include "generate/generation.h"
#include "generate/options.h"
#include "generate/request.h"
#include "library/job.h"
#include "library/state.h"
#include "protocols/routes.h"

namespace lockstep {
namespace {

Json parse_argument(std::string_view text, std::string_view name) {
  try {
    return parse_request_json(std::string(text), name);
  } catch (const Error& error) {
    throw std::invalid_argument(error.what());
  }
}

std::optional<GrammarSpec> response_format(const Sampling& sampling) {
  using Kind = GrammarSpec::Kind;
  std::vector<GrammarSpec> given;
  if (!sampling.json_schema.empty()) {
    const Json schema = parse_argument(sampling.json_schema, "json_schema");
    if (!schema.is_object()) throw std::invalid_argument("json_schema must be a JSON object");
    given.push_back({.kind = Kind::kJsonSchema, .text = dump_json(schema), .is_strict = sampling.strict});
  }
  if (sampling.json_object) given.push_back({.kind = Kind::kJsonObject});
  if (!sampling.regex.empty()) given.push_back({.kind = Kind::kRegex, .text = sampling.regex});
  if (!sampling.choice.empty()) given.push_back({.kind = Kind::kChoice, .choices = sampling.choice});
  if (!sampling.grammar.empty()) given.push_back({.kind = Kind::kEbnf, .text = sampling.grammar});
  if (given.size() > 1)
    throw std::invalid_argument("set only one of json_schema, json_object, regex, choice and grammar");
  return given.empty() ? std::nullopt : std::optional(std::move(given.front()));
}

GenerationRequest request_with(const Llm::State& llm, const Sampling& sampling) {
  GenerationRequest request{.seed = sampling.seed,
                            .choices = sampling.choices,
                            .max_tokens = sampling.max_tokens,
                            .stop_strings = sampling.stop,
                            .top_logprobs = sampling.top_logprobs};
  const auto copy = [](const SamplingOption& /*option*/, const auto& given, auto& value) { value = given; };
  for_each_sampling_option(copy, sampling, request.sampling);
  request.response_format = response_format(sampling);
  request.min_tokens = sampling.min_tokens;
  request.stop_tokens = sampling.stop_token_ids;
  request.ignore_eos = sampling.ignore_eos;
  request.allowed_tokens = sampling.allowed_token_ids;
  request.bad_words = sampling.bad_words;
  request.skip_special = sampling.skip_special_tokens;
  request.include_stop = sampling.include_stop_str_in_output;
  request.score_prompt = sampling.prompt_logprobs.has_value();
  request.prompt_top_logprobs = sampling.prompt_logprobs;
  request.ranks = sampling.top_logprobs > 0 || request.score_prompt;
  request.sampling_mask = true;
  request.routed_experts_from = sampling.routed_experts_prompt_start;
  request.adapter = find_lora(llm, sampling.lora);
  return request;
}

GenerationRequest completion_request(const Llm::State& llm, Prompt prompt, const Sampling& sampling) {
  GenerationRequest request = request_with(llm, sampling);
  request.input = std::vector{std::move(prompt)};
  request.max_tokens = sampling.max_tokens.value_or(kDefaultCompletionTokens);
  return request;
}

Job start(const std::shared_ptr<Llm::State>& llm, PreparedRequest request) {
  return start_job(llm->generator, llm->served.engine.routing(), std::move(request), llm);
}

Job start(const std::shared_ptr<Llm::State>& llm, const GenerationRequest& request) {
  return start(llm, with_public_errors([&] { return prepare(llm->served, request); }));
}

PreparedRequest prepare_body(const ServedModel& model, const Json& body) {
  const ApiCall call{model, Field(body), {.created = std::time(nullptr)}};
  ApiAnswer answer = call.body["messages"] ? create_chat_completion(call) : create_completion(call);
  auto& plan = std::get<PlannedReply>(answer);
  const Field logprobs = call.body["logprobs"];
  plan.request.ranks |= logprobs && !logprobs.is_among("[false]") && plan.request.max_tokens != 0;
  plan.request.sampling_mask = true;
  PreparedRequest request = plan.prepare().request;
  if (request.prompts.size() > 1) fail<UsageError>("a request has one prompt here; submit one for each");
  return request;
}

}  // namespace

Json parse_request(std::string_view text) {
  Json body = parse_argument(text, "the request");
  if (!body.is_object()) throw std::invalid_argument("a request must be a JSON object");
  return body;
}

Llm::Llm(const std::string& model, const LlmOptions& options)
    : state_(with_public_errors([&] { return std::make_shared<State>(session_options(model, options)); })) {}

Job Llm::generate(std::string_view prompt, const Sampling& sampling) const {
  return start(state_, completion_request(*state_, TextPrompt{std::string(prompt)}, sampling));
}

Job Llm::generate(const std::vector<int32_t>& prompt, const Sampling& sampling) const {
  return start(state_, completion_request(*state_, prompt, sampling));
}

Job Llm::chat(const std::vector<ChatMessage>& messages, const Sampling& sampling) const {
  GenerationRequest request = request_with(*state_, sampling);
  Chat& chat = request.input.emplace<Chat>();
  for (const ChatMessage& message : messages) {
    ClientMessage& turn = chat.messages.emplace_back(ClientMessage{.role = message.role, .text = message.content});
    for (const std::string& bytes : message.images) {
      const std::string name = fmt::format("messages[{}].images[{}]", chat.messages.size() - 1, turn.images.size());
      turn.images.push_back({0, std::make_shared<const ImageSource>(ImageSource{name, bytes})});
    }
  }
  return start(state_, request);
}

Job Llm::submit(std::string_view request) const {
  const Json body = parse_request(request);
  return start(state_, with_public_errors([&] { return prepare_body(state_->served, body); }));
}

std::vector<ScoredToken> Llm::score(const std::vector<int32_t>& tokens, int top_logprobs) const {
  return score(tokens, top_logprobs, {});
}

std::vector<ScoredToken> Llm::score(const std::vector<int32_t>& tokens, int top_logprobs,
                                    const std::string& lora) const {
  GenerationRequest request =
      completion_request(*state_, tokens, {.max_tokens = 0, .top_logprobs = top_logprobs, .lora = lora});
  request.score_prompt = true;
  return start(state_, request).result().prompt;
}

std::vector<int32_t> Llm::tokenize(std::string_view text, bool add_special) const {
  return state_->session.tokenizer().encode(text, {.add_special = add_special});
}

std::string Llm::detokenize(const std::vector<int32_t>& tokens) const {
  const int vocabulary = state_->session.engine().vocabulary();
  for (const int32_t token : tokens) {
    if (token < 0 || token >= vocabulary) {
      fail<std::invalid_argument>("token id {} is outside the vocabulary of {}", token, vocabulary);
    }
  }
  return state_->session.tokenizer().decode(tokens);
}

int Llm::context() const { return state_->session.engine().context(); }

const std::string& Llm::fingerprint() const { return state_->session.fingerprint(); }

const char* version() { return LOCKSTEP_VERSION; }

void set_quiet(bool quiet) { set_log_level(quiet ? LogLevel::kWarning : LogLevel::kInfo); }

}  // namespace lockstep
