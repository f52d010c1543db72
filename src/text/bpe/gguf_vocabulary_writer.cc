#include "text/bpe/gguf_vocabulary.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/strings.h"
#include "formats/gguf.h"
#include "text/bpe/readers.h"
#include "text/bpe/word_splitter.h"

namespace lockstep {
namespace {

// Bounds the work on a piece, far above any real one.
constexpr size_t kLongestMerged = 4096;

// Files spell one pattern in many ways, so tokenizers are compared by what they do to this.
constexpr std::string_view kProbeText =
    "It's DON'T we'LL camelCaseHTTPServer x1 22 333 4444 1234567 a/b//c\n/d !?\r\n\r\n(e) .f $g_h  i   \n\n  \tj, k."
    " caf\u00E9 cafe\u0301 \uFB01 \u0928\u092E\u0938\u094D\u0924\u0947 \u4F60\u597Dab\u3002\u3053\u3093 \uD55C\uAE00"
    " \u0663\u0664 \u00BD \U0001F98A\u2026 +=<>  ";

std::vector<std::string> probe_words(const TokenizerSpec& spec) {
  const WordSplitter splitter(spec);
  std::vector<std::string> words;
  splitter.split(splitter.normalize(kProbeText), true, [&](std::string_view word) { words.emplace_back(word); });
  return words;
}

std::string pre_tokenizer_name(const TokenizerSpec& spec) {
  const std::vector<std::string> words = probe_words(spec);
  for (const std::string_view name : distinct_pre_tokenizer_names()) {
    TokenizerSpec named;
    apply_named_pre_tokenizer(name, named);
    if (named.whole_words_first == spec.whole_words_first && probe_words(named) == words) return std::string(name);
  }
  fail("its tokenizer splits words in a way that GGUF has no name for");
}

// tiktoken lists no merges: any two pieces that spell a third are joined, in the order of the third.
std::vector<std::string> implied_merges(const TokenizerSpec& spec) {
  std::unordered_set<std::string_view> known;
  for (size_t id = 0; id < spec.pieces.size(); ++id) known.insert(spec.pieces[id]);
  std::vector<std::string> merges;
  for (size_t id = 0; id < spec.pieces.size(); ++id) {
    const std::string_view piece = spec.pieces[id];
    for (size_t cut = 1; cut < std::min(piece.size(), kLongestMerged); ++cut) {
      if (known.contains(piece.substr(0, cut)) && known.contains(piece.substr(cut))) {
        merges.push_back(fmt::format("{} {}", piece.substr(0, cut), piece.substr(cut)));
      }
    }
  }
  return merges;
}

void write_byte_level(const TokenizerSpec& spec, GgufMetadata& metadata) {
  std::vector<std::string> merges;
  if (!spec.scores.empty()) merges = implied_merges(spec);
  for (size_t i = 0; i < spec.merges.size(); i += 2) {
    merges.push_back(fmt::format("{} {}", spec.merges[i], spec.merges[i + 1]));
  }
  metadata.set_string("tokenizer.ggml.model", "gpt2");
  metadata.set_string("tokenizer.ggml.pre", pre_tokenizer_name(spec));
  metadata.set_strings("tokenizer.ggml.merges", std::move(merges));
}

// GGUF has scores in place of SentencePiece's merges: the sooner a piece is made, the higher.
void write_sentencepiece(const TokenizerSpec& spec, GgufMetadata& metadata) {
  const std::string marked = replace_all(kProbeText, " ", kSpaceMark);
  const std::vector<std::string> words = probe_words(spec);
  const bool has_prefix = words == std::vector{std::string(kSpaceMark) + marked};
  if (!spec.byte_fallback || (!has_prefix && words != std::vector{marked})) {
    fail("its tokenizer is neither byte-level BPE nor plain SentencePiece BPE, the two kinds that GGUF holds");
  }
  std::unordered_map<std::string, size_t> ranks;
  for (size_t i = 0; i < spec.merges.size(); i += 2) {
    ranks.emplace(std::string(spec.merges[i]).append(spec.merges[i + 1]), ranks.size());
  }
  std::vector<double> scores;
  for (const std::string& token : metadata.strings("tokenizer.ggml.tokens")) {
    const auto rank = ranks.find(token);
    scores.push_back(-static_cast<double>(rank == ranks.end() ? ranks.size() : rank->second));
  }
  metadata.set_string("tokenizer.ggml.model", "llama");
  metadata.set_reals("tokenizer.ggml.scores", std::move(scores));
  metadata.set_bool("tokenizer.ggml.add_space_prefix", has_prefix);
}

void write_tokens(const TokenizerSpec& spec, size_t size, GgufMetadata& metadata) {
  std::vector<std::string> tokens(size);
  std::vector<int64_t> types(size, kNormal);
  if (spec.pieces.size() > size)
    fail("its tokenizer has {} tokens, but its embedding only {}", spec.pieces.size(), size);
  for (size_t id = 0; id < spec.pieces.size(); ++id) {
    const std::string& token = tokens[id] = spec.pieces[id];
    if (spec.byte_fallback && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) types[id] = kByte;
  }
  for (const AddedToken& token : spec.added) {
    // The model can neither read nor write a token past its embedding.
    if (static_cast<size_t>(token.id) >= size) continue;
    tokens[token.id] = token.text;
    types[token.id] = token.id == spec.unknown_piece ? kUnknown : token.special ? kControl : kUserDefined;
  }
  for (size_t id = 0; id < size; ++id) {
    if (!tokens[id].empty()) continue;
    tokens[id] = fmt::format("[PAD{}]", id);
    types[id] = kUnused;
  }
  metadata.set_strings("tokenizer.ggml.tokens", std::move(tokens));
  metadata.set_integers("tokenizer.ggml.token_type", std::move(types));
}

// GGUF has room for three tokens that end a reply.
void write_special_tokens(const TokenizerSpec& spec, std::span<const TokenId> stop_tokens, GgufMetadata& metadata) {
  const auto write = [&](const char* role, std::optional<TokenId> token) {
    if (token) metadata.set_integer(fmt::format("tokenizer.ggml.{}_token_id", role), *token);
  };
  const TokenizerInfo& info = spec.info;
  if (spec.prefix.size() > 1 || (!spec.suffix.empty() && spec.suffix != std::vector{info.eos.value_or(-1)})) {
    fail("its tokenizer puts tokens around a text that GGUF cannot describe");
  }
  write("bos", spec.prefix.empty() ? info.bos : spec.prefix.front());
  write("eos", info.eos);
  write("padding", info.pad);
  write("unknown", info.unknown ? info.unknown : spec.unknown_piece);
  std::vector<const char*> free_roles = {"eom", "eot"};
  if (!info.eos) free_roles.push_back("eos");
  for (const TokenId token : stop_tokens) {
    if (token == info.eos || free_roles.empty()) continue;
    write(free_roles.back(), token);
    free_roles.pop_back();
  }
  metadata.set_bool("tokenizer.ggml.add_bos_token", !spec.prefix.empty());
  metadata.set_bool("tokenizer.ggml.add_eos_token", !spec.suffix.empty());
}

void write_templates(const TokenizerInfo& info, GgufMetadata& metadata) {
  if (!info.chat_template.empty()) metadata.set_string("tokenizer.chat_template", info.chat_template);
  if (info.tool_chat_template.empty()) return;
  metadata.set_string("tokenizer.chat_template.tool_use", info.tool_chat_template);
  metadata.set_strings("tokenizer.chat_templates", {"tool_use"});
}

}  // namespace

void add_gguf_vocabulary(const std::filesystem::path& model, int size, std::span<const TokenId> stop_tokens,
                         GgufMetadata& metadata, bool has_replies) {
  if (!is_directory(model)) {
    const GgufMetadata source = read_gguf_metadata(model);
    for (const auto& [key, value] : source.entries()) {
      if (key.starts_with("tokenizer.")) metadata.set(key, value);
    }
    return carry_gguf_extensions(source, metadata);
  }
  TokenizerSpec spec = read_tokenizer_files(model);
  // GGUF can put only the EOS after a text. Qwen3-Embedding puts another token there, and has no other use for an EOS.
  const bool uses_eos = has_replies || spec.info.chat_template.find("eos_token") != std::string::npos;
  if (!uses_eos && spec.suffix.size() == 1) spec.info.eos = spec.suffix.front();
  try {
    write_tokens(spec, size, metadata);
    (spec.byte_level ? write_byte_level : write_sentencepiece)(spec, metadata);
    write_special_tokens(spec, stop_tokens, metadata);
    write_templates(spec.info, metadata);
    write_gguf_extensions(spec, metadata);
  } catch (const Error& error) {
    fail("cannot convert {}: {}", model.string(), error.what());
  }
}

}  // namespace lockstep
