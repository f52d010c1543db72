#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "formats/gguf_metadata.h"
#include "text/bpe/gguf_vocabulary.h"
#include "text/bpe/readers.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {
namespace {

// Under tokenizer.ggml. The model's loader reads suppress_tokens.
constexpr std::string_view kObeyedKeys =
    "model pre tokens token_type scores merges add_bos_token add_eos_token eos_token_ids suppress_tokens";
// A separator stands only between two texts, and added_tokens repeats what token_type says.
constexpr std::string_view kHarmlessKeys = "add_sep_token token_type_count added_tokens";
// Known, but not supported unless off or empty.
constexpr std::string_view kSwitchedOffKeys =
    "add_space_prefix remove_extra_whitespaces precompiled_charsmap normalizer.lowercase normalizer.strip_accents "
    "add_padding_token add_unknown_token add_mask_token add_cls_token";

bool is_off(const GgufValue& value) {
  return value.reals.empty() && std::ranges::all_of(value.strings, &std::string::empty) &&
         std::ranges::all_of(value.integers, [](int64_t number) { return number == 0; });
}

void check_keys(const GgufMetadata& metadata, std::string_view model) {
  constexpr std::string_view kGgml = "tokenizer.ggml.";
  for (const auto& [key, value] : metadata.entries()) {
    if (!key.starts_with("tokenizer.") || is_gguf_extension(key)) continue;
    // Templates by other names are for callers who ask for them, and the JSON is a copy for other programs.
    if (key.starts_with("tokenizer.chat_template") || key == "tokenizer.huggingface.json") continue;
    if (!key.starts_with(kGgml)) refuse_unknown_key(key);
    const std::string_view name = std::string_view(key).substr(kGgml.size());
    // Naming a token for another role, such as filling in the middle, changes no text.
    if (is_listed(name, kObeyedKeys) || is_listed(name, kHarmlessKeys) || name.ends_with("_token_id")) continue;
    if (name == "add_space_prefix" && model == "llama") continue;
    if (!is_listed(name, kSwitchedOffKeys)) refuse_unknown_key(key);
    if (!is_off(value)) fail("{} is set, which is not supported for the tokenizer model '{}'", key, model);
  }
}

void read_tokens(const GgufMetadata& metadata, TokenizerSpec& spec) {
  const auto tokens = metadata.strings("tokenizer.ggml.tokens");
  const auto types = metadata.integers("tokenizer.ggml.token_type");
  if (tokens.size() > kMaxVocabulary) fail("the vocabulary has more than {} tokens", kMaxVocabulary);
  if (!types.empty() && types.size() != tokens.size()) {
    fail("the vocabulary has {} tokens but {} token types", tokens.size(), types.size());
  }
  for (size_t id = 0; id < tokens.size(); ++id) {
    const int64_t type = types.empty() ? 0 : types[id];
    // Converters pad the vocabulary to the embedding's size with placeholders, which have no text.
    const bool padding = type == kUnused && tokens[id].starts_with("[PAD");
    spec.pieces.push_back(padding ? std::string_view() : tokens[id]);
    if (type == kUnknown || type == kControl || type == kUserDefined) {
      spec.added.push_back({tokens[id], static_cast<TokenId>(id), type != kUserDefined});
    }
  }
}

void read_merges(const GgufMetadata& metadata, TokenizerSpec& spec) {
  if (!metadata.contains("tokenizer.ggml.merges")) fail("the vocabulary has no tokenizer.ggml.merges");
  for (const std::string_view merge : metadata.strings("tokenizer.ggml.merges")) {
    const size_t space = merge.find(' ', 1);
    if (space == std::string_view::npos) fail("the merge '{}' is not two pieces", merge);
    spec.merges.push_back(merge.substr(0, space));
    spec.merges.push_back(merge.substr(space + 1));
  }
}

void read_scores(const GgufMetadata& metadata, TokenizerSpec& spec) {
  const auto scores = metadata.reals("tokenizer.ggml.scores");
  if (scores.size() != spec.pieces.size()) {
    fail("the vocabulary has {} tokens but {} scores", spec.pieces.size(), scores.size());
  }
  spec.scores.assign(scores.begin(), scores.end());
}

void set_up_sentencepiece(bool space_prefix, TokenizerSpec& spec) {
  spec.byte_fallback = true;
  spec.fuse_unknown = true;
  spec.unknown_piece = spec.info.unknown;
  set_space_prefix(space_prefix ? SpacePrefix::kEveryPart : SpacePrefix::kNone, spec);
}

void read_info(const GgufMetadata& metadata, TokenizerSpec& spec) {
  const auto token = [&](std::string_view role) -> std::optional<TokenId> {
    const auto id = metadata.find_integer(fmt::format("tokenizer.ggml.{}_token_id", role));
    if (!id || *id < 0 || *id >= static_cast<int64_t>(spec.pieces.size())) return std::nullopt;
    return static_cast<TokenId>(*id);
  };
  TokenizerInfo& info = spec.info;
  info.bos = token("bos");
  info.eos = token("eos");
  info.pad = token("padding");
  info.unknown = token("unknown");
  for (const auto& id : {token("eot"), token("eom")}) {
    if (id) info.end_of_turn.push_back(*id);
  }
  for (const int64_t id : metadata.integers("tokenizer.ggml.eos_token_ids")) {
    if (id >= 0 && id < kMaxVocabulary) info.end_of_turn.push_back(static_cast<TokenId>(id));
  }
  info.chat_template = metadata.find_string("tokenizer.chat_template").value_or("");
  info.tool_chat_template = metadata.find_string("tokenizer.chat_template.tool_use").value_or("");
}

void read_framing(const GgufMetadata& metadata, std::string_view model, bool bos_by_default, TokenizerSpec& spec) {
  TokenizerInfo& info = spec.info;
  const std::optional<bool> add_bos = metadata.find_bool("tokenizer.ggml.add_bos_token");
  const bool add_eos = metadata.find_bool("tokenizer.ggml.add_eos_token").value_or(false);
  if (add_bos == true && !info.bos) fail("tokenizer.ggml.add_bos_token is set, but bos_token_id names no token");
  if (add_eos && !info.eos) fail("tokenizer.ggml.add_eos_token is set, but eos_token_id names no token");
  // Gemma 4 writes nonsense without BOS, yet many of its files say not to add one. llama.cpp overrules them too.
  info.bos_starts_chat = info.bos && (model == "gemma4" || add_bos.value_or(bos_by_default));
  if (info.bos_starts_chat) spec.prefix = {*info.bos};
  if (add_eos) spec.suffix = {*info.eos};
}

}  // namespace

TokenizerSpec read_gguf_vocabulary(const GgufMetadata& metadata) {
  const std::string model = metadata.find_string("tokenizer.ggml.model").value_or("none");
  if (model == "none" || model == "no_vocab") fail("the file holds no vocabulary");
  TokenizerSpec spec;
  read_tokens(metadata, spec);
  read_info(metadata, spec);

  bool bos_by_default = true;
  if (model == "gpt2") {
    const std::string name = metadata.find_string("tokenizer.ggml.pre").value_or("default");
    if (name == "default") fail("the file does not name its pre-tokenizer (tokenizer.ggml.pre); convert it again");
    spec.byte_level = true;
    apply_named_pre_tokenizer(name, spec);
    read_merges(metadata, spec);
    bos_by_default = is_listed(name, "llama3 llama-v3 llama-bpe llama4 falcon3 falcon-h1 lfm2 midm-2.0 tekken pixtral");
  } else if (model == "llama") {
    set_up_sentencepiece(metadata.find_bool("tokenizer.ggml.add_space_prefix").value_or(true), spec);
    read_scores(metadata, spec);
  } else if (model == "gemma4") {
    set_up_sentencepiece(false, spec);
    read_merges(metadata, spec);
  } else {
    fail("the tokenizer model '{}' is not supported; only byte-level and SentencePiece BPE are", model);
  }
  check_keys(metadata, model);
  read_framing(metadata, model, bos_by_default, spec);
  read_gguf_extensions(metadata, spec);
  return spec;
}

}  // namespace lockstep
