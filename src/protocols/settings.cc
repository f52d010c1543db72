#include "protocols/settings.h"

#include <algorithm>
#include <charconv>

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
    TokenId token = -1;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size() || token < 0 || token >= vocabulary) {
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys", vocabulary - 1));
    }
    biases.emplace_back(token, bias.number_or(0));
  }
  return LogitBiases(std::move(biases));
}

void read_sampling(const Field& body, int vocabulary, SamplingSettings& sampling) {
  sampling.temperature = body["temperature"].number_or(sampling.temperature);
  sampling.top_p = body["top_p"].number_or(sampling.top_p);
  sampling.min_p = body["min_p"].number_or(sampling.min_p);
  sampling.top_k = static_cast<int>(std::clamp<int64_t>(body["top_k"].integer_or(sampling.top_k, -1), 0, vocabulary));
  sampling.repetition_penalty = Field::one_of_aliases({body["repetition_penalty"], body["repeat_penalty"]})
                                    .number_or(sampling.repetition_penalty);
  sampling.frequency_penalty = body["frequency_penalty"].number_or(sampling.frequency_penalty);
  sampling.presence_penalty = body["presence_penalty"].number_or(sampling.presence_penalty);
  sampling.logit_bias = read_logit_bias(body["logit_bias"], vocabulary);
}

// llama.cpp's penalties look back over a window of tokens. Ours look back over all of them.
void read_penalty_window(const Field& window, int context, SamplingSettings& sampling) {
  const int tokens = window.limit_or(context);
  if (tokens == 0) {
    sampling.repetition_penalty = 1;
    sampling.frequency_penalty = sampling.presence_penalty = 0;
  }
  const bool penalizes =
      sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 || sampling.presence_penalty != 0;
  if (penalizes && tokens < context) window.refuse("is not supported with a penalty, which always covers all tokens");
}

std::string read_salt(const Field& field) {
  const std::string salt = field.string_or("");
  if (salt.size() > kMaxSaltBytes) field.refuse(fmt::format("is over {} bytes", kMaxSaltBytes));
  return fmt::format("{}:{}", salt.size(), salt);
}

}  // namespace

Field length_limit(const Field& body) {
  return Field::one_of_aliases({body["max_tokens"], body["max_completion_tokens"], body["max_output_tokens"],
                                body["max_new_tokens"], body["n_predict"]});
}

Request read_settings(const ApiCall& call) {
  const Field& body = call.body;
  const int vocabulary = call.model.engine.vocabulary();
  Request request = call.model.defaults;
  read_sampling(body, vocabulary, request.sampling);
  read_penalty_window(body["repeat_last_n"], call.model.engine.context(), request.sampling);
  request.max_tokens = length_limit(body).limit_or(request.max_tokens);

  // Clients written for other local servers ask for a random seed with -1.
  const Field seed = Field::one_of_aliases({body["seed"], body["sampling_seed"]});
  request.seed = seed && seed.dump() != "-1" ? seed.bits() : call.stamp.seed;

  if (body["ignore_eos"].boolean_or(false)) request.stop_tokens.clear();
  if (const Field stops = body["stop_token_ids"]; !stops.items(kMaxStops).empty()) {
    for (const TokenId token : stops.token_ids(vocabulary)) request.stop_tokens.push_back(token);
  }

  request.cache_salt =
      fmt::format("{}:{}{}", call.stamp.tenant, read_salt(body["cache_salt"]), read_salt(body["extra_key"]));
  return request;
}

std::vector<std::string> read_stop_strings(const Field& body) {
  std::vector<std::string> strings;
  for (const Field& stop : {body["stop"], body["stop_sequences"]}) {
    for (const Field& item : stop.is_string() ? std::vector{stop} : stop.items(kMaxStops)) {
      if (!item.is_set()) continue;
      if (item.string().size() > kMaxStopBytes) item.refuse(fmt::format("is over {} bytes", kMaxStopBytes));
      strings.push_back(item.string());
    }
  }
  return strings;
}

}  // namespace lockstep
