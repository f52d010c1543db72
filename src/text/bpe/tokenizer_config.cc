// tokenizer_config.json, read as transformers 5 reads it.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/strings.h"
#include "text/bpe/readers.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {
namespace {

constexpr std::string_view kObeyedKeys =
    "added_tokens_decoder additional_special_tokens extra_special_tokens model_specific_special_tokens chat_template "
    "tokenizer_class auto_map add_prefix_space legacy fix_mistral_regex do_lower_case errors";

constexpr std::string_view kHarmlessKeys =
    // Padding and truncation, which a caller has to ask for.
    "model_max_length max_len max_length padding padding_side pad_to_multiple_of pad_token_type_id truncation "
    "truncation_side truncation_strategy stride "
    // What a call returns besides ids.
    "model_input_names return_tensors return_dict add_special_tokens return_attention_mask return_token_type_ids "
    "trim_offsets "
    // Where the files came from and how they were loaded.
    "backend is_local local_files_only name_or_path tokenizer_file vocab_file merges_file special_tokens_map_file "
    "files_loaded from_slow use_fast fast trust_remote_code verbose device_map cache_dir revision subfolder token "
    "transformers_version unsloth_fixed vocab_size model_type torch_dtype dtype force_download resume_download proxies "
    "use_auth_token use_safetensors low_cpu_mem_usage attn_implementation "
    // transformers passes over these for BPE, or where tokenizer.json has the say.
    "clean_up_tokenization_spaces spaces_between_special_tokens use_default_system_prompt pretokenize_regex "
    // Images, and other programs' reply parsers.
    "processor_class image_seq_length min_pixels max_pixels response_schema response_template tool_parser_type";

// Known, but not supported unless off.
constexpr std::string_view kSwitchedOffKeys =
    "split_special_tokens remove_space sp_model_kwargs init_inputs suffix_first "
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";

// In the order in which transformers gives ids to those that the vocabulary lacks.
constexpr const char* kStandardRoles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                          "pad_token", "cls_token", "mask_token"};

bool names_token(std::string_view key, const Field& value) {
  return key.ends_with("_token") && (value.is_string() || value.is_object());
}

void check_keys(const Field& config, const TokenizerSpec& spec) {
  const bool is_tiktoken = !spec.scores.empty();
  for (const auto& [key, value] : config.members()) {
    if (!value || key.starts_with('_') || names_token(key, value) || key.ends_with("_token_id")) continue;
    // Beside a tokenizer.json, its post-processor decides what is added.
    const bool adds_token = key == "add_bos_token" || key == "add_eos_token";
    if (is_listed(key, kObeyedKeys) || is_listed(key, kHarmlessKeys) || (adds_token && !is_tiktoken)) continue;
    if (!adds_token && !is_listed(key, kSwitchedOffKeys)) refuse_unknown_key(key);
    if (value.json() != false && !value.json().empty()) fail("'{}' is set, which is not supported", key);
  }
  if (config["errors"].string_or("replace") != "replace") fail("'errors' is not supported unless it is 'replace'");
  const auto lowers = [](const NormalizerStep& step) { return step.kind == NormalizerStep::Kind::kLowercase; };
  if (config["do_lower_case"].boolean_or(false) && std::ranges::none_of(spec.normalizer, lowers)) {
    fail("'do_lower_case' is set, but the vocabulary has no such normalizer");
  }
  const Field auto_map = config["auto_map"];
  for (const Json& code : (auto_map.is_object() ? auto_map["AutoTokenizer"] : auto_map).json()) {
    if (code.is_string() && !code.get_ref<const std::string&>().ends_with(".TikTokenTokenizer")) {
      fail("'auto_map' asks for the tokenizer code {:.100}, which Lockstep does not run", dump_json(code));
    }
  }
}

// Some of transformers' classes build the steps before BPE from these settings, whatever tokenizer.json says.
void read_space_prefix(const Field& config, TokenizerSpec& spec) {
  const std::string type = config["tokenizer_class"].string_or("");
  const SpacePrefix in_file = find_space_prefix(spec);
  const bool wanted = config["add_prefix_space"].boolean_or(in_file != SpacePrefix::kNone);
  if (spec.byte_level) {
    if (wanted == (in_file != SpacePrefix::kNone) || !(type.starts_with("Qwen") || type.starts_with("GPT"))) return;
    fail("'add_prefix_space' is {}, but the vocabulary says the opposite", wanted);
  }
  if (!type.starts_with("LlamaTokenizer")) return;
  const bool legacy =
      config["legacy"].boolean_or(in_file == SpacePrefix::kEveryPart || in_file == SpacePrefix::kWhereMissing);
  const SpacePrefix prefix = !wanted  ? SpacePrefix::kNone
                             : legacy ? SpacePrefix::kWhereMissing
                                      : SpacePrefix::kFirstPart;
  const bool agrees = prefix == in_file || (prefix == SpacePrefix::kWhereMissing && in_file == SpacePrefix::kEveryPart);
  if (!agrees) set_space_prefix(prefix, spec);
}

// Some of Mistral's folders were converted with another family's split pattern.
void fix_mistral_pattern(TokenizerSpec& spec) {
  TokenizerSpec tekken;
  apply_named_pre_tokenizer("tekken", tekken);
  spec.pre_tokenizer.resize(std::max<size_t>(1, spec.pre_tokenizer.size()));
  spec.pre_tokenizer.front() = tekken.pre_tokenizer.front();
}

// Adds to the tokens that are found in a text before BPE runs.
class AddedTokens {
 public:
  explicit AddedTokens(TokenizerSpec& spec) : spec_(spec), next_id_(static_cast<TokenId>(spec.pieces.size())) {
    for (AddedToken& token : std::exchange(spec.added, {})) append(std::move(token));
  }

  // An entry of added_tokens_decoder, whose options replace those in tokenizer.json.
  void define(AddedToken token) {
    if (const auto known = indices_.find(token.text); known != indices_.end()) {
      token.id = spec_.added[known->second].id;
      spec_.added[known->second] = std::move(token);
      return;
    }
    if (ids_.contains(token.id)) token.id = id_for(token.text);
    append(std::move(token));
  }

  // A special token that a setting names, as its text or as an object. It is added unless it has been.
  const AddedToken* name(const Field& value) {
    AddedToken token = value.is_object() ? json_added_token(value, 0) : AddedToken{value.string_or("")};
    if (token.text.empty()) return nullptr;
    if (const auto known = indices_.find(token.text); known != indices_.end()) return &spec_.added[known->second];
    token.id = id_for(token.text);
    token.special = true;
    append(std::move(token));
    return &spec_.added.back();
  }

 private:
  TokenId id_for(std::string_view text) {
    for (size_t id = 0, count = pieces_.empty() ? spec_.pieces.size() : 0; id < count; ++id) {
      pieces_[spec_.pieces[id]] = static_cast<TokenId>(id);
    }
    const auto piece = pieces_.find(text);
    return piece == pieces_.end() ? json_token_id(next_id_) : piece->second;
  }

  void append(AddedToken token) {
    indices_[token.text] = spec_.added.size();
    ids_.insert(token.id);
    next_id_ = std::max(next_id_, token.id + 1);
    spec_.added.push_back(std::move(token));
  }

  TokenizerSpec& spec_;
  std::unordered_map<std::string, size_t> indices_;
  std::unordered_set<TokenId> ids_;
  std::unordered_map<std::string_view, TokenId> pieces_;  // Filled on first use, which most models never make.
  TokenId next_id_;
};

void read_special_tokens(const Field& config, TokenizerSpec& spec) {
  AddedTokens added(spec);
  for (const auto& [key, entry] : config["added_tokens_decoder"].members(kMaxVocabulary)) {
    added.define(json_added_token(entry, json_token_id(whole_number(key).value_or(-1))));
  }
  TokenizerInfo& info = spec.info;
  const auto read_role = [&](std::string_view role, const Field& value) {
    const AddedToken* token = added.name(value);
    if (token == nullptr) return;
    if (role == "bos_token") {
      info.bos = token->id;
    } else if (role == "eos_token") {
      info.eos = token->id;
    } else if (role == "pad_token") {
      info.pad = token->id;
    } else if (role == "unk_token") {
      info.unknown = token->id;
    } else if (!role.empty()) {
      info.named_tokens[std::string(role)] = token->text;
    }
  };
  for (const char* role : kStandardRoles) read_role(role, config[role]);
  for (const auto& [key, value] : config.members()) {
    if (names_token(key, value)) read_role(key, value);
  }
  for (const char* key : {"model_specific_special_tokens", "extra_special_tokens", "additional_special_tokens"}) {
    if (const Field tokens = config[key]; tokens.is_object()) {
      for (const auto& [role, value] : tokens.members()) read_role(role, value);
    } else {
      for (const Field& value : tokens.is_string() ? std::vector{tokens} : tokens.items()) read_role("", value);
    }
  }
}

}  // namespace

void read_chat_templates(const Field& config, TokenizerInfo& info) {
  const auto add = [&](std::string_view name, const Field& source) {
    if (name == "default") info.chat_template = source.string_or("");
    if (name == "tool_use") info.tool_chat_template = source.string_or("");
  };
  const Field templates = config["chat_template"];
  if (templates.is_string()) {
    add("default", templates);
  } else if (templates.is_object()) {
    for (const auto& [name, source] : templates.members()) add(name, source.is_object() ? source["template"] : source);
  } else {
    for (const Field& entry : templates.items()) add(entry["name"].string_or(""), entry["template"]);
  }
}

void read_tokenizer_config(const Field& config, std::string_view model_type, TokenizerSpec& spec) {
  check_keys(config, spec);
  read_space_prefix(config, spec);
  const bool is_mistral = model_type.starts_with("mistral") || model_type.starts_with("ministral");
  if (is_mistral && spec.byte_level && config["fix_mistral_regex"].boolean_or(false)) fix_mistral_pattern(spec);
  read_special_tokens(config, spec);
  read_chat_templates(config, spec.info);
}

}  // namespace lockstep
