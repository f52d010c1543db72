#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.h"

namespace lockstep {

class MarkedText;
struct TokenizerSpec;

// What a model's files say about its tokens, besides the vocabulary.
struct TokenizerInfo {
  std::optional<TokenId> bos;
  std::optional<TokenId> eos;
  std::optional<TokenId> pad;
  std::optional<TokenId> unknown;
  std::map<std::string, std::string> named_tokens;  // The texts of further ones, such as image_token, for templates.
  bool bos_starts_chat = false;                     // Even if the template prints none, as GGUF's add_bos_token asks.
  std::vector<TokenId> end_of_turn;                 // Every token that ends a reply, `eos` included.
  std::string chat_template;                        // Empty if the model has none.
  std::string tool_chat_template;                   // A few models ship a second template for requests with tools.
};

struct EncodeOptions {
  bool add_special = true;    // Add the BOS or EOS token if the model asks for it.
  bool parse_special = true;  // Turn the text of control tokens into those tokens.
  // For a prompt, the context that it must fit. A text that is far too long throws ContextOverflow, after work in
  // proportion to the context. Any other gets all its tokens, for the caller to check.
  std::optional<int> context;
};

// Byte-level or SentencePiece-style BPE. Immutable, safe to share between threads and cheap to copy.
class Tokenizer {
 public:
  // `model` is a Hugging Face folder, a tokenizer.json or a GGUF file.
  static Tokenizer load(const std::filesystem::path& model);
  // One token per byte, ChatML's control tokens, then filler up to `size`: for random-weight models with no vocabulary.
  static Tokenizer of_bytes(int size);
  explicit Tokenizer(TokenizerSpec spec);

  // Bytes that are not UTF-8 are read as U+FFFD.
  std::vector<TokenId> encode(std::string_view text, EncodeOptions options = {}) const;
  // Adds nothing, and parses control tokens only outside the users' ranges.
  std::vector<TokenId> encode(const MarkedText& text, std::optional<int> context = std::nullopt) const;

  // Always valid UTF-8. Undoes the space that SentencePiece puts before a text.
  std::string decode(std::span<const TokenId> tokens, bool skip_special = false) const;
  // Whether `decode` has such a space to undo.
  bool drops_leading_space() const;

  // May be part of a character. Empty for ids beyond the vocabulary, which padded models can produce.
  std::string_view token_bytes(TokenId token) const;
  bool is_special(TokenId token) const;
  bool ends_turn(TokenId token) const;
  // The added or control token spelt `text`.
  std::optional<TokenId> find_added(std::string_view text) const;

  // Each token as the model's files spell it, such as "Ġthe".
  std::vector<std::string> spellings() const;

  int size() const;
  const TokenizerInfo& info() const;
  // Tokenizers with equal hashes encode and decode alike, and have the same templates.
  uint64_t hash() const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

// Throws ContextOverflow for a prompt of `bytes` that is far too long, after work in proportion to the context.
// `count_sample` gives the tokens in a part of the prompt of about the size that it is told. It is called for ever
// larger parts up to half of the whole, and so not at all for ordinary text that fits.
void refuse_far_too_long(size_t bytes, int context, const std::function<size_t(size_t bytes)>& count_sample);

}  // namespace lockstep
