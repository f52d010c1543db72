#include "server/api/settings.h"

#include <algorithm>
#include <charconv>

namespace lockstep {
namespace {

constexpr size_t kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;
constexpr size_t kMaxBiasedTokens = 4096;
constexpr size_t kMaxSaltBytes = 1024;

// Fields of other servers' dialects. Clients often send them with the value that turns them off.
void refuse_foreign_settings(const Field& body) {
  refuse_unsupported(body, {"allowed_token_ids",
                            "bad_words",
                            "dry_multiplier",
                            "dynatemp_range",
                            "grammar",
                            "guided_choice",
                            "guided_grammar",
                            "guided_json",
                            "guided_regex",
                            "json_schema",
                            "include_stop_str_in_output",
                            "logits_processors",
                            "min_tokens",
                            "mirostat",
                            "no_repeat_ngram_size",
                            "prompt_embeds",
                            "structured_outputs",
                            "top_a",
                            "truncate_prompt_tokens",
                            "use_beam_search",
                            "xtc_probability"});
  for (const std::string_view name : {"length_penalty", "tfs_z", "typical_p"}) {
    if (body[name].number_or(1) != 1) body[name].refuse("is not supported");
  }
  if (!body["skip_special_tokens"].boolean_or(true)) {
    body["skip_special_tokens"].refuse("cannot be turned off; use return_token_ids");
  }
  if (body["prompt_logprobs"]) body["prompt_logprobs"].refuse("is not supported; use echo with logprobs");
}

std::vector<std::pair<TokenId, float>> read_logit_bias(const Field& field, int vocabulary) {
  std::vector<std::pair<TokenId, float>> biases;
  for (const auto& [key, bias] : field.members(kMaxBiasedTokens)) {
    TokenId token = -1;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size() || token < 0 || token >= vocabulary) {
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys", vocabulary - 1));
    }
    biases.emplace_back(token, bias.number_or(0));
  }
  return biases;
}

void read_sampling(const Field& body, int vocabulary, SamplingSettings& sampling) {
  sampling.temperature = body["temperature"].number_or(sampling.temperature);
  sampling.top_p = body["top_p"].number_or(sampling.top_p);
  sampling.min_p = body["min_p"].number_or(sampling.min_p);
  sampling.top_k = static_cast<int>(std::clamp<int64_t>(body["top_k"].integer_or(sampling.top_k, -1), 0, vocabulary));
  sampling.repetition_penalty =
      body["repetition_penalty"].otherwise(body["repeat_penalty"]).number_or(sampling.repetition_penalty);
  sampling.frequency_penalty = body["frequency_penalty"].number_or(sampling.frequency_penalty);
  sampling.presence_penalty = body["presence_penalty"].number_or(sampling.presence_penalty);
  sampling.logit_bias = read_logit_bias(body["logit_bias"], vocabulary);
}

}  // namespace

Request read_settings(const ApiCall& call) {
  const Field& body = call.body;
  const int vocabulary = call.model.engine.vocabulary();
  refuse_foreign_settings(body);
  Request request = call.model.defaults;
  read_sampling(body, vocabulary, request.sampling);

  // Clients written for other local servers ask for a random seed with -1.
  const Field seed = body["seed"];
  request.seed = seed && seed.dump() != "-1" ? seed.bits() : call.stamp.seed;

  if (body["ignore_eos"].boolean_or(false)) request.stop_tokens.clear();
  if (const Field stops = body["stop_token_ids"]; !stops.items(kMaxStops).empty()) {
    for (const TokenId token : stops.token_ids(vocabulary)) request.stop_tokens.push_back(token);
  }

  const std::string salt = body["cache_salt"].string_or("");
  if (salt.size() > kMaxSaltBytes) body["cache_salt"].refuse(fmt::format("is over {} bytes", kMaxSaltBytes));
  request.cache_salt = fmt::format("{}:{}", call.stamp.tenant, salt);
  return request;
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  std::vector<std::string> strings;
  for (const Field& item : stop.is_string() ? std::vector{stop} : stop.items(kMaxStops)) {
    if (!item.is_set()) continue;
    if (item.string().size() > kMaxStopBytes) item.refuse(fmt::format("is over {} bytes", kMaxStopBytes));
    strings.push_back(item.string());
  }
  return strings;
}

void refuse_unsupported(const Field& body, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (const Field field = body[name]; field.is_set()) field.refuse("is not supported");
  }
}

}  // namespace lockstep
