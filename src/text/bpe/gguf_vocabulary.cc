#include <algorithm>

#include "base/error.h"
#include "formats/gguf_metadata.h"
#include "text/bpe/gguf_token_type.h"
#include "text/bpe/known_patterns.h"
#include "text/bpe/readers.h"

namespace lockstep {
namespace {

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
  spec.strip_leading_space = space_prefix;
  if (space_prefix) spec.normalizer.push_back({NormalizerStep::Kind::kPrepend, "", std::string(kSpaceMark)});
  spec.normalizer.push_back({NormalizerStep::Kind::kReplace, " ", std::string(kSpaceMark)});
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
  info.chat_template = metadata.find_string("tokenizer.chat_template").value_or("");
  info.tool_chat_template = metadata.find_string("tokenizer.chat_template.tool_use").value_or("");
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
    bos_by_default = name.starts_with("llama") || name == "tekken";
  } else if (model == "llama") {
    set_up_sentencepiece(metadata.find_bool("tokenizer.ggml.add_space_prefix").value_or(true), spec);
    read_scores(metadata, spec);
  } else if (model == "gemma4") {
    set_up_sentencepiece(false, spec);
    read_merges(metadata, spec);
  } else {
    fail("the tokenizer model '{}' is not supported; only byte-level and SentencePiece BPE are", model);
  }
  if (spec.info.bos && metadata.find_bool("tokenizer.ggml.add_bos_token").value_or(bos_by_default)) {
    spec.prefix = {*spec.info.bos};
  }
  if (spec.info.eos && metadata.find_bool("tokenizer.ggml.add_eos_token").value_or(false)) {
    spec.suffix = {*spec.info.eos};
  }
  return spec;
}

}  // namespace lockstep
