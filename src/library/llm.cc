// Every call becomes a request to one of the server's routes, so the library and the server cannot drift apart.
#include "lockstep/llm.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "base/log.h"
#include "base/random.h"
#include "generate/options.h"
#include "generate/session_model.h"
#include "library/job.h"
#include "protocols/request_body.h"
#include "protocols/routes.h"

namespace lockstep {

struct Llm::State {
  explicit State(const SessionOptions& options) : session(options) {}

  Session session;
  const ServedModel served = served_model(session);
  JobRunner runner{served};
};

namespace {

// Runs `action`, and reports the caller's mistakes as std::invalid_argument.
template <class Action>
auto with_public_errors(Action action) {
  try {
    return action();
  } catch (const Error& error) {
    if (current_api_error(Dialect::kOpenAi).status == 400) throw std::invalid_argument(error.what());
    throw;
  }
}

Json parse_argument(std::string_view text, std::string_view name) {
  try {
    return parse_request_json(std::string(text), name);
  } catch (const Error& error) {
    throw std::invalid_argument(error.what());
  }
}

Json sampling_body(const Sampling& sampling, const char* top_logprobs_name) {
  Json body;
  const auto set = [&body](const char* name, const auto& value) {
    if (value) body[name] = *value;
  };
  set("max_tokens", sampling.max_tokens);
  for_each_sampling_option([&](const SamplingOption& option, const auto& value) { set(option.name, value); }, sampling);
  set("seed", sampling.seed);
  body["stop"] = sampling.stop;
  body["n"] = sampling.choices;
  body[top_logprobs_name] = sampling.top_logprobs;
  if (!sampling.json_schema.empty()) {
    body["response_format"]["type"] = "json_schema";
    body["response_format"]["json_schema"]["schema"] = parse_argument(sampling.json_schema, "json_schema");
  }
  return body;
}

Json completion_body(Json prompt, const Sampling& sampling) {
  Json body = sampling_body(sampling, "logprobs");
  body["prompt"] = std::move(prompt);
  return body;
}

Job start_job(const std::shared_ptr<Llm::State>& llm, const Json& body) {
  return with_public_errors([&] {
    if (!body.is_object()) fail<UsageError>("a request must be a JSON object");
    const Field fields(body);
    const Stamp stamp{.created = std::time(nullptr), .seed = random_seed()};
    const ApiRoute& route = *find_api_route(fields["messages"] ? "/v1/chat/completions" : "/v1/completions");
    Task task = std::get<Task>(answer(route, {llm->served, fields, stamp}));
    if (task.requests.size() > 1) fail<UsageError>("a request has one prompt here; submit one for each");
    return llm->runner.start(std::move(task), llm);
  });
}

}  // namespace

Llm::Llm(const std::string& model, const LlmOptions& options)
    : state_(with_public_errors([&] { return std::make_shared<State>(session_options(model, options)); })) {}

Job Llm::generate(std::string_view prompt, const Sampling& sampling) const {
  return start_job(state_, completion_body(prompt, sampling));
}

Job Llm::generate(const std::vector<int32_t>& prompt, const Sampling& sampling) const {
  return start_job(state_, completion_body(prompt, sampling));
}

Job Llm::chat(const std::vector<ChatMessage>& messages, const Sampling& sampling) const {
  Json body = sampling_body(sampling, "top_logprobs");
  Json& list = body["messages"] = Json::array();
  for (const ChatMessage& message : messages) {
    Json& entry = list.emplace_back();
    entry["role"] = message.role;
    entry["content"] = message.content;
  }
  return start_job(state_, body);
}

Job Llm::submit(std::string_view request) const { return start_job(state_, parse_argument(request, "the request")); }

std::vector<ScoredToken> Llm::score(const std::vector<int32_t>& tokens, int top_logprobs) const {
  Json body = completion_body(tokens, {.max_tokens = 0, .top_logprobs = top_logprobs});
  body["echo"] = true;
  return start_job(state_, body).result().prompt;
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
