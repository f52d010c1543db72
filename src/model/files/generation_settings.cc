#include "model/files/generation_settings.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/untrusted.h"

namespace lockstep {
namespace {

struct RealSetting {
  const char* key;
  const char* gguf;  // after kGgufSampling; null where GGUF has none
  std::optional<float> GenerationDefaults::*value;
};

constexpr std::array kRealSettings = std::to_array<RealSetting>({
    {"temperature", "temp", &GenerationDefaults::temperature},
    {"top_p", "top_p", &GenerationDefaults::top_p},
    {"min_p", "min_p", &GenerationDefaults::min_p},
    {"repetition_penalty", "penalty_repeat", &GenerationDefaults::repetition_penalty},
    {"frequency_penalty", nullptr, &GenerationDefaults::frequency_penalty},
    {"presence_penalty", nullptr, &GenerationDefaults::presence_penalty},
});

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

void read_bans(const Config& settings, int vocabulary, GenerationDefaults& defaults) {
  std::vector<int> suppressed = settings.integers("suppress_tokens");
  for (std::vector<int>& word : settings.integer_lists("bad_words_ids")) {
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

// Leaves "top_k" and "do_sample" to the caller.
void read_shared_settings(const Config& settings, Model& model) {
  GenerationDefaults& defaults = model.generation;
  for (const RealSetting& setting : kRealSettings) {
    if (settings.has(setting.key)) defaults.*setting.value = static_cast<float>(settings.real(setting.key));
  }
  if (settings.has("max_new_tokens")) defaults.max_tokens = settings.count("max_new_tokens", INT32_MAX);
  add_tokens(settings.integers("eos_token_id"), model.description.vocabulary, defaults.stop_tokens);
  read_bans(settings, model.description.vocabulary, defaults);

  for (const auto& [key, value] : kSwitchedOff) settings.expect(key, value);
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
void refuse_other_gguf_samplers(const GgufMetadata& metadata, const std::string& source) {
  const bool has_penalty = metadata.find_real(kGgufSampling + "penalty_repeat").value_or(1) != 1;
  for (const auto& entry : metadata.entries()) {
    const std::string& key = entry.first;
    if (!key.starts_with(kGgufSampling)) continue;
    const std::string name = key.substr(kGgufSampling.size());
    const auto is_this = [&](const RealSetting& setting) { return setting.gguf != nullptr && name == setting.gguf; };
    if (name == "top_k" || std::ranges::any_of(kRealSettings, is_this)) continue;
    if (name == "xtc_threshold" || name == "mirostat_tau" || name == "mirostat_eta") continue;
    if ((name == "xtc_probability" || name == "mirostat") && metadata.get_real(key) == 0) continue;
    // Our penalty looks at the whole context, which is -1.
    if (name == "penalty_last_n" && (!has_penalty || metadata.get_integer(key) == -1)) continue;
    fail("{}: the sampling setting {} is not supported; to run without it, remove it with gguf-new-metadata", source,
         quote(key));
  }
}

}  // namespace

void read_generation_settings_of_config(const Config& config, Model& model) {
  read_shared_settings(config, model);
  // transformers 4 could write its own defaults here, which are not the publisher's choice.
  constexpr int kDefaultTopK = 50;
  config.ignore({"do_sample"});
  if (const int top_k = config.integer("top_k", kDefaultTopK); top_k != kDefaultTopK) {
    model.generation.top_k = std::max(top_k, 0);
  }
}

void read_generation_config(const Config& settings, Model& model) {
  read_shared_settings(settings, model);
  if (settings.has("top_k")) model.generation.top_k = std::max(settings.integer("top_k", 0), 0);
  if (!settings.flag("do_sample", true)) model.generation.temperature = 0;
  settings.refuse_unknown_keys();
}

void read_gguf_generation_settings(const GgufMetadata& metadata, Model& model) {
  refuse_other_gguf_samplers(metadata, model.path);
  Json settings = {{"eos_token_id", gguf_stop_tokens(metadata)}};
  for (const RealSetting& setting : kRealSettings) {
    if (setting.gguf == nullptr) continue;
    if (const auto value = metadata.find_real(kGgufSampling + setting.gguf)) settings[setting.key] = *value;
  }
  if (const auto top_k = metadata.find_integer(kGgufSampling + "top_k")) {
    settings["top_k"] = std::clamp<int64_t>(*top_k, 0, INT32_MAX);
  }
  for (const int64_t token : metadata.integers(kGgufSuppressKey)) settings["suppress_tokens"].push_back(token);
  read_generation_config({std::move(settings), model.path}, model);

  if (const auto text = metadata.find_string(kGgufGenerationKey)) {
    const std::string source = fmt::format("{} in {}", kGgufGenerationKey, model.path);
    read_generation_config({parse_json(*text, source), source}, model);
  }
}

void write_gguf_generation_settings(const GenerationDefaults& defaults, GgufMetadata& metadata) {
  Json rest = Json::object();
  for (const RealSetting& setting : kRealSettings) {
    const std::optional<float>& value = defaults.*setting.value;
    if (value && setting.gguf != nullptr) metadata.set_real(kGgufSampling + setting.gguf, *value);
    if (value && setting.gguf == nullptr) rest[setting.key] = *value;
  }
  if (defaults.top_k) metadata.set_integer(kGgufSampling + "top_k", *defaults.top_k, GgufType::kI32);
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
