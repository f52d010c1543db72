#include "model/twin/twin_files.h"

#include <string>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/utf8.h"

namespace lockstep {
namespace {

constexpr const char* kChatMl =
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}{{ message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}";

// Readers insist on a merge. This one joins two bytes that UTF-8 never holds.
constexpr const char* kOnlyMerge = "þ ÿ";

// Byte-level BPE spells a byte as itself if it is visible in Latin-1, and otherwise as a letter from U+0100 on.
std::vector<std::string> spellings(int size) {
  std::vector<std::string> tokens(kTwinEndOfText);
  char32_t next_substitute = 0x100;
  for (char32_t byte = 0; byte < tokens.size(); ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    append_utf8(tokens[byte], is_visible ? byte : next_substitute++);
  }
  tokens.insert(tokens.end(), {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "þÿ"});
  if (size < std::ssize(tokens)) fail("a written twin needs a vocabulary of {} or more, not {}", tokens.size(), size);
  while (std::ssize(tokens) < size) tokens.push_back(fmt::format("{}t{}", tokens[' '], tokens.size()));
  return tokens;
}

std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter;
  }
  return result + '"';
}

}  // namespace

void add_twin_vocabulary(int size, GgufMetadata& metadata) {
  constexpr int64_t kNormalToken = 1;
  constexpr int64_t kControlToken = 3;
  metadata.set_strings("tokenizer.ggml.tokens", spellings(size));
  std::vector<int64_t> types(size, kNormalToken);
  for (TokenId token = kTwinEndOfText; token <= kTwinEndOfTurn; ++token) types[token] = kControlToken;
  metadata.set_integers("tokenizer.ggml.token_type", std::move(types));
  metadata.set_strings("tokenizer.ggml.merges", {kOnlyMerge});
  metadata.set_string("tokenizer.ggml.model", "gpt2");
  metadata.set_string("tokenizer.ggml.pre", "gpt-2");
  metadata.set_integer("tokenizer.ggml.bos_token_id", kTwinEndOfText);
  metadata.set_integer("tokenizer.ggml.eos_token_id", kTwinEndOfTurn);
  metadata.set_bool("tokenizer.ggml.add_bos_token", false);
  metadata.set_string("tokenizer.chat_template", kChatMl);
}

void write_twin_tokenizer(int size, const std::filesystem::path& folder) {
  const std::vector<std::string> tokens = spellings(size);
  std::string vocabulary;
  for (TokenId id = 0; id < size; ++id)
    vocabulary += fmt::format("{}{}: {}", id > 0 ? ", " : "", json_string(tokens[id]), id);
  std::string added;
  for (TokenId id = kTwinEndOfText; id <= kTwinEndOfTurn; ++id) {
    added += fmt::format(R"({}{{"id": {}, "content": "{}", "special": true, "single_word": false, "lstrip": false, )"
                         R"("rstrip": false, "normalized": false}})",
                         added.empty() ? "" : ", ", id, tokens[id]);
  }
  constexpr const char* kByteLevel =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true})";
  write_file(folder / "tokenizer.json",
             fmt::format(R"({{"version": "1.0", "added_tokens": [{0}], "pre_tokenizer": {1}, "decoder": {1}, )"
                         R"("model": {{"type": "BPE", "merges": ["{2}"], "vocab": {{{3}}}}}}})",
                         added, kByteLevel, kOnlyMerge, vocabulary));
  write_file(folder / "tokenizer_config.json",
             fmt::format(R"({{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "{}", "chat_template": {}}})",
                         tokens[kTwinEndOfTurn], json_string(kChatMl)));
}

}  // namespace lockstep
