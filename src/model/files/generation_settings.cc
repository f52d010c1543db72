#include "model/files/generation_settings.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/untrusted.h"

namespace lockstep {
namespace {

// Ways of decoding that we lack, and the value that switches each off. Those that null switches off need no entry.
constexpr std::array kSwitchedOff = std::to_array<std::pair<const char*, const char*>>({
    {"num_beams", "1"},
    {"num_beam_groups", "1"},
    {"num_return_sequences", "1"},
    {"min_length", "0"},
    {"min_new_tokens", "0"},
    {"typical_p", "1"},
    {"epsilon_cutoff", "0"},
    {"eta_cutoff", "0"},
    {"penalty_alpha", "0"},
    {"guidance_scale", "1"},
    {"no_repeat_ngram_size", "0"},
    {"encoder_no_repeat_ngram_size", "0"},
    {"encoder_repetition_penalty", "1"},
    {"token_healing", "false"},
});

const std::string kGgufSampling = "general.sampling.";
constexpr std::string_view kGgufSuppressKey = "tokenizer.ggml.suppress_tokens";

bool contains(const std::vector<TokenId>& tokens, TokenId token) { return std::ranges::count(tokens, token) > 0; }

// As in transformers, an id outside the vocabulary is no error here: the model never writes it.
void add_tokens(const std::vector<int>& tokens, int vocabulary, std::vector<TokenId>& list) {
  std::vector<bool> is_listed(vocabulary);
  for (const TokenId token : list) is_listed[token] = true;
  for (const int token : tokens) {
    if (token < 0 || token >= vocabulary || is_listed[token]) continue;
    is_listed[token] = true;
    list.push_back(token);
  }
}

void read_bans(const Field& settings, int vocabulary, GenerationDefaults& defaults) {
  std::vector<int> suppressed = settings["suppress_tokens"].integers();
  for (const Field& entry : settings["bad_words_ids"].items()) {
    std::vector<int> word = entry.is_array() ? entry.integers() : std::vector<int>();
    if (word.empty() || std::ranges::min(word) < 0 || std::ranges::max(word) >= vocabulary) {
      settings.refuse("each entry of \"bad_words_ids\" must list token ids from 0 to {}", vocabulary - 1);
    }
    if (word.size() > 1) {
      defaults.bad_words.push_back(std::move(word));
    } else if (!contains(defaults.stop_tokens, word[0])) {  // transformers lets a reply end
      suppressed.push_back(word[0]);
    }
  }
  add_tokens(suppressed, vocabulary, defaults.suppressed_tokens);
}

void read_setting(const Field& settings, const char* key, std::optional<float>& value) {
  value = static_cast<float>(settings[key].real());
}

// Publishers switch a count off with -1.
void read_setting(const Field& settings, const char* key, std::optional<int>& value) {
  value = std::max(settings[key].integer_or(0), 0);
}

// What config.json and generation_config.json mean alike. Leaves "do_sample" to the caller.
void read_shared_settings(const Field& settings, Model& model) {
  GenerationDefaults& defaults = model.generation;
  const auto read = [&](const SamplingOption& option, auto& value) {
    if (settings.has(option.name)) read_setting(settings, option.name, value);
  };
  for_each_sampling_option(read, defaults.sampling);
  if (settings.has("max_new_tokens")) defaults.max_tokens = settings["max_new_tokens"].count(INT32_MAX);
  add_tokens(settings["eos_token_id"].integers(), model.description.vocabulary, defaults.stop_tokens);
  read_bans(settings, model.description.vocabulary, defaults);

  for (const auto& [key, value] : kSwitchedOff) settings[key].expect(value);
  // Records, and tokens that the tokenizer names again.
  settings.ignore({"_*", "*_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"});
  // The length of prompt and reply together is the context's to limit, as in vLLM.
  settings.ignore({"max_length"});
  // These steer only a beam search.
  settings.ignore({"early_stopping", "length_penalty", "diversity_penalty", "low_memory"});
  // What transformers returns, and how it gets there.
  settings.ignore({"output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict*",
                   "renormalize_logits", "remove_invalid_values", "use_cache", "cache_implementation", "cache_config",
                   "max_cache_len", "attn_implementation", "compile_config", "disable_compile",
                   "continuous_batching_config", "prefill_chunk_size", "trust_remote_code"});
  // Speculation, which changes no reply.
  settings.ignore({"use_mtp", "speculation_type", "is_assistant", "num_assistant_tokens*",
                   "assistant_confidence_threshold", "assistant_early_exit", "*_lookbehind", "prompt_lookup_num_tokens",
                   "max_matching_ngram_size"});
}

std::vector<TokenId> gguf_stop_tokens(const GgufMetadata& metadata) {
  std::vector<TokenId> tokens;
  for (const char* kind : {"eos", "eot", "eom"}) {
    const int64_t token = metadata.find_integer(fmt::format("tokenizer.ggml.{}_token_id", kind)).value_or(-1);
    if (token >= 0 && token <= INT32_MAX) tokens.push_back(static_cast<TokenId>(token));
  }
  return tokens;
}

// llama.cpp's samplers that we lack must be switched off.
void refuse_other_gguf_samplers(const GgufMetadata& metadata, const std::vector<std::string>& ours,
                                const std::string& source) {
  const bool has_penalty = metadata.find_real(kGgufSampling + "penalty_repeat").value_or(1) != 1;
  for (const auto& entry : metadata.entries()) {
    const std::string& key = entry.first;
    if (!key.starts_with(kGgufSampling) || std::ranges::count(ours, key) > 0) continue;
    const std::string name = key.substr(kGgufSampling.size());
    if (name == "xtc_threshold" || name == "mirostat_tau" || name == "mirostat_eta") continue;
    if ((name == "xtc_probability" || name == "mirostat") && metadata.get_real(key) == 0) continue;
    // Our penalty looks at the whole context, which is -1.
    if (name == "penalty_last_n" && (!has_penalty || metadata.get_integer(key) == -1)) continue;
    fail("{}: the sampling setting {} is not supported; to run without it, remove it with gguf-new-metadata", source,
         quote(key));
  }
}

}  // namespace

void read_generation_settings_of_config(const Field& config, Model& model) {
  std::optional<int>& top_k = model.generation.sampling.top_k;
  const std::optional<int> earlier = top_k;
  read_shared_settings(config, model);
  // transformers 4 could write its own defaults here, which are not the publisher's choice.
  constexpr int kDefaultTopK = 50;
  if (top_k == kDefaultTopK) top_k = earlier;
  config.ignore({"do_sample"});
}

void read_generation_config(const Field& settings, Model& model) {
  read_shared_settings(settings, model);
  if (!settings["do_sample"].boolean_or(true)) model.generation.sampling.temperature = 0;
  settings.refuse_unknown_keys();
}

void read_gguf_generation_settings(const GgufMetadata& metadata, Model& model) {
  Json settings = {{"eos_token_id", gguf_stop_tokens(metadata)}};
  std::vector<std::string> ours;
  const auto read = [&]<class Number>(const SamplingOption& option, const std::optional<Number>& /*value*/) {
    if (option.gguf_key == nullptr) return;
    const std::string& key = ours.emplace_back(kGgufSampling + option.gguf_key);
    if constexpr (std::is_integral_v<Number>) {
      if (const auto value = metadata.find_integer(key))
        settings[option.name] = std::clamp<int64_t>(*value, 0, INT32_MAX);
    } else if (const auto value = metadata.find_real(key)) {
      settings[option.name] = *value;
    }
  };
  for_each_sampling_option(read, model.generation.sampling);
  refuse_other_gguf_samplers(metadata, ours, model.path);
  for (const int64_t token : metadata.integers(kGgufSuppressKey)) settings["suppress_tokens"].push_back(token);
  read_generation_config({std::move(settings), model.path}, model);

  if (const auto text = metadata.find_string(kGgufGenerationKey)) {
    const std::string source = fmt::format("{} in {}", kGgufGenerationKey, model.path);
    read_generation_config({parse_json(*text, source), source}, model);
  }
}

void write_gguf_generation_settings(const GenerationDefaults& defaults, GgufMetadata& metadata) {
  Json rest = Json::object();
  const auto write = [&]<class Number>(const SamplingOption& option, const std::optional<Number>& value) {
    if (!value) return;
    if (option.gguf_key == nullptr) {
      rest[option.name] = *value;
    } else if constexpr (std::is_integral_v<Number>) {
      metadata.set_integer(kGgufSampling + option.gguf_key, *value, GgufType::kI32);
    } else {
      metadata.set_real(kGgufSampling + option.gguf_key, *value);
    }
  };
  for_each_sampling_option(write, defaults.sampling);
  if (const auto& tokens = defaults.suppressed_tokens; !tokens.empty()) {
    metadata.set_integers(kGgufSuppressKey, {tokens.begin(), tokens.end()});
  }
  if (defaults.max_tokens) rest["max_new_tokens"] = *defaults.max_tokens;
  if (!defaults.bad_words.empty()) rest["bad_words_ids"] = defaults.bad_words;
  const std::vector<TokenId> written = gguf_stop_tokens(metadata);
  for (const TokenId token : defaults.stop_tokens) {
    if (!contains(written, token)) rest["eos_token_id"].push_back(token);
  }
  if (!rest.empty()) metadata.set_string(kGgufGenerationKey, dump_json(rest));
}

}  // namespace lockstep
