#include "text/bpe/gguf_vocabulary.h"

#include <algorithm>
#include <unordered_set>

#include "base/error.h"
#include "text/bpe/tokenizer_spec.h"

namespace lockstep {
namespace {

// True if add_bos_token does not apply to chats, as in a folder, where only the template gives them a BOS token.
constexpr std::string_view kRawOnlyBos = "tokenizer.lockstep.add_bos_to_raw_text_only";
constexpr std::string_view kPrependScheme = "tokenizer.lockstep.prepend_scheme";
constexpr std::string_view kNamedTokens = "tokenizer.lockstep.named_tokens";  // Each is name=text.
// Each lists the ids of the added tokens with that option.
constexpr std::pair<std::string_view, bool AddedToken::*> kTokenOptions[] = {
    {"tokenizer.lockstep.normalized_tokens", &AddedToken::normalized},
    {"tokenizer.lockstep.lstrip_tokens", &AddedToken::strip_left},
    {"tokenizer.lockstep.rstrip_tokens", &AddedToken::strip_right},
    {"tokenizer.lockstep.single_word_tokens", &AddedToken::single_word},
};

// Files from our first release lack kRawOnlyBos. They have key_length but no general.type, which tells them from
// llama.cpp's: for the families that we run, its converter never wrote the one without the other.
bool adds_bos_to_raw_text_only(const GgufMetadata& metadata) {
  const std::string architecture = metadata.find_string("general.architecture").value_or("");
  const bool is_ours = !metadata.contains("general.type") && metadata.contains("general.name") &&
                       metadata.contains("general.quantization_version") &&
                       metadata.contains(architecture + ".attention.key_length") &&
                       metadata.find_string("tokenizer.ggml.model") != "gemma4";
  return metadata.find_bool(kRawOnlyBos).value_or(is_ours);
}

}  // namespace

void write_gguf_extensions(const TokenizerSpec& spec, GgufMetadata& metadata) {
  metadata.set_bool(kRawOnlyBos, !spec.prefix.empty());
  const SpacePrefix prefix = spec.byte_level ? SpacePrefix::kNone : find_space_prefix(spec);
  if (prefix == SpacePrefix::kFirstPart || prefix == SpacePrefix::kWhereMissing) {
    metadata.set_string(kPrependScheme, prefix == SpacePrefix::kFirstPart ? "first" : "always");
  }
  std::vector<std::string> named;
  for (const auto& [name, text] : spec.info.named_tokens) named.push_back(fmt::format("{}={}", name, text));
  if (!named.empty()) metadata.set_strings(kNamedTokens, std::move(named));
  for (const auto& [key, option] : kTokenOptions) {
    std::vector<int64_t> ids;
    for (const AddedToken& token : spec.added) {
      if (token.*option) ids.push_back(token.id);
    }
    if (!ids.empty()) metadata.set_integers(key, std::move(ids));
  }
}

void carry_gguf_extensions(const GgufMetadata& source, GgufMetadata& metadata) {
  metadata.set_bool(kRawOnlyBos, adds_bos_to_raw_text_only(source));
}

bool is_gguf_extension(std::string_view key) {
  return key == kRawOnlyBos || key == kPrependScheme || key == kNamedTokens ||
         std::ranges::any_of(kTokenOptions, [key](const auto& option) { return option.first == key; });
}

void read_gguf_extensions(const GgufMetadata& metadata, TokenizerSpec& spec) {
  if (adds_bos_to_raw_text_only(metadata)) spec.info.bos_starts_chat = false;
  if (const auto scheme = metadata.find_string(kPrependScheme); scheme && spec.strip_leading_space) {
    if (scheme != "first" && scheme != "always") fail("{} must be 'first' or 'always'", kPrependScheme);
    set_space_prefix(scheme == "first" ? SpacePrefix::kFirstPart : SpacePrefix::kWhereMissing, spec);
  }
  for (const std::string& entry : metadata.strings(kNamedTokens)) {
    const size_t equals = entry.find('=');
    if (equals == std::string::npos) fail("each entry of {} must be name=text", kNamedTokens);
    spec.info.named_tokens[entry.substr(0, equals)] = entry.substr(equals + 1);
  }
  for (const auto& [key, option] : kTokenOptions) {
    const auto listed = metadata.integers(key);
    const std::unordered_set<int64_t> ids(listed.begin(), listed.end());
    for (AddedToken& token : spec.added) token.*option = ids.contains(token.id);
  }
}

}  // namespace lockstep
