#include "protocols/api_call.h"

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "generate/adapters.h"

namespace lockstep {
namespace {

constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxBiasedTokens = 4096;
constexpr size_t kMaxSaltBytes = 1024;

LogitBiases read_logit_bias(const Field& field, int vocabulary) {
  if (!field.is_set()) return {};
  std::vector<LogitBiases::Entry> biases;
  for (const auto& [key, bias] : field.members(kMaxBiasedTokens)) {
    const TokenId token = whole_number(key).value_or(vocabulary);
    if (token >= vocabulary) field.refuse("must have token ids from 0 to {} as its keys", vocabulary - 1);
    biases.emplace_back(token, bias.number_or(0));
  }
  return LogitBiases(std::move(biases));
}

void read_sampling(const Field& body, SamplingOverrides& sampling) {
  const auto read = [&]<class Number>(const SamplingOption& option, std::optional<Number>& value) {
    const Field field =
        option.alias ? Field::one_of_aliases({body[option.name], body[option.alias]}) : body[option.name];
    if (!field) return;
    if constexpr (std::is_integral_v<Number>) {
      value = static_cast<Number>(std::clamp<int64_t>(field.integer_or(0, -1), 0, std::numeric_limits<Number>::max()));
    } else {
      value = field.number_or(0);
    }
  };
  for_each_sampling_option(read, sampling);
}

// llama.cpp's penalties look back over a window of tokens. Ours look back over all of them.
void read_penalty_window(const Field& window, const ServedModel& model, SamplingOverrides& sampling) {
  const int tokens = window.limit_or(model.engine.context());
  if (tokens == 0) {
    sampling.repetition_penalty = 1;
    sampling.frequency_penalty = sampling.presence_penalty = 0;
  }
  SamplingSettings used = model.defaults.sampling;
  sampling.apply(used);
  const bool penalizes = used.repetition_penalty != 1 || used.frequency_penalty != 0 || used.presence_penalty != 0;
  if (penalizes && tokens < model.engine.context()) {
    window.refuse("is not supported with a penalty, which always covers all tokens");
  }
}

std::vector<std::string> read_stop_strings(const Field& body) {
  std::vector<std::string> strings;
  for (const Field& stop : {body["stop"], body["stop_sequences"]}) {
    for (const Field& item : stop.is_string() ? std::vector{stop} : stop.items(kMaxStops)) {
      if (!item.is_set()) continue;
      if (item.string().size() > kMaxStopBytes) item.refuse("is over {} bytes", kMaxStopBytes);
      strings.push_back(item.string());
    }
  }
  return strings;
}

void read_token_rules(const Field& body, int vocabulary, GenerationRequest& request) {
  const Field least = Field::one_of_aliases({body["min_tokens"], body["min_new_tokens"]});
  if (least.is_set()) request.min_tokens = least.count_or(0);
  if (const Field allowed = body["allowed_token_ids"]; allowed.is_set())
    request.allowed_tokens = allowed.token_ids(vocabulary);
  if (const Field words = body["bad_words"]; words.is_set()) request.bad_words = words.strings();
}

// Each part comes with its name and length, so that no two requests make one salt out of different parts.
std::string read_cache_salt(const Field& body) {
  std::string salt;
  for (const char* name : {"cache_salt", "extra_key"}) {
    const std::string part = body[name].string_or("");
    if (part.size() > kMaxSaltBytes) body[name].refuse("is over {} bytes", kMaxSaltBytes);
    if (!part.empty()) salt += fmt::format("{}:{}:{}", name, part.size(), part);
  }
  return salt;
}

}  // namespace

std::shared_ptr<const Adapter> read_adapter(const ApiCall& call) {
  return adapters_of(call.model) != nullptr ? choose_adapter(call.model, call.body["model"].string_or("")) : nullptr;
}

GenerationRequest read_settings(const ApiCall& call) { return read_settings(call, call.body); }

GenerationRequest read_settings(const ApiCall& call, const Field& body) {
  const int vocabulary = call.model.engine.vocabulary();
  GenerationRequest request{.tenant = call.metadata.tenant, .tenant_id = call.metadata.tenant_id};
  request.adapter = read_adapter(call);
  read_sampling(body, request.sampling);
  request.logit_bias = read_logit_bias(body["logit_bias"], vocabulary);
  read_penalty_window(body["repeat_last_n"], call.model, request.sampling);
  const Field length = Field::one_of_aliases({body["max_tokens"], body["max_completion_tokens"],
                                              body["max_output_tokens"], body["max_new_tokens"], body["n_predict"]});
  if (length) request.max_tokens = length.limit_or(0);

  // Clients written for other local servers ask for a random seed with -1.
  const Field seed = Field::one_of_aliases({body["seed"], body["sampling_seed"]});
  request.seed = seed && seed.dump() != "-1" ? seed.bits() : call.metadata.seed;

  request.ignore_eos = body["ignore_eos"].boolean_or(false);
  if (const Field stops = body["stop_token_ids"]; !stops.items(kMaxStops).empty()) {
    request.stop_tokens = stops.token_ids(vocabulary);
  }
  read_token_rules(body, vocabulary, request);
  request.stop_strings = read_stop_strings(body);
  request.include_stop =
      Field::one_of_aliases({body["include_stop_str_in_output"], body["no_stop_trim"]}).boolean_or(false);
  request.skip_special = body["skip_special_tokens"].boolean_or(true);
  request.cache_salt = read_cache_salt(call.body);
  return request;
}

}  // namespace lockstep
