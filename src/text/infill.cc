#include "text/infill.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "text/marked_text.h"

namespace lockstep {

struct Infill::Convention {
  std::array<std::string_view, 3> markers;  // before the first text, before the second, and after it
  bool suffix_first = false;
};

namespace {

constexpr Infill::Convention kConventions[] = {
    {{"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}},     // Qwen, Granite, CodeGemma
    {{"<fim_prefix>", "<fim_suffix>", "<fim_middle>"}},           // StarCoder
    {{"<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"}},  // GLM
    {{"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"}},     // DeepSeek
    {{"[SUFFIX]", "[PREFIX]", ""}, true},                         // Codestral
};

constexpr std::string_view kEndings[] = {"<|endoftext|>", "<|fim_pad|>", "<|file_sep|>",      "<|repo_name|>",
                                         "<file_sep>",    "<fim_pad>",   "<|file_separator|>"};

}  // namespace

std::optional<Infill> Infill::of(const Tokenizer& tokenizer) {
  const auto is_known = [&](std::string_view marker) { return marker.empty() || tokenizer.find_added(marker); };
  for (const Convention& convention : kConventions) {
    if (std::ranges::all_of(convention.markers, is_known)) return Infill(tokenizer, convention);
  }
  return std::nullopt;
}

std::vector<TokenId> Infill::prompt(const std::string& prefix, const std::string& suffix, int context) const {
  const auto& [markers, suffix_first] = *convention_;
  MarkedText text;
  text.append(markers[0]);
  text.append(suffix_first ? suffix : prefix, true);
  text.append(markers[1]);
  text.append(suffix_first ? prefix : suffix, true);
  text.append(markers[2]);
  std::vector<TokenId> tokens = tokenizer_.encode(text, context);
  const std::vector<TokenId> framing = tokenizer_.encode("");
  if (!framing.empty() && framing[0] == tokenizer_.info().bos) tokens.insert(tokens.begin(), framing[0]);
  return tokens;
}

std::vector<TokenId> Infill::stop_tokens() const {
  std::vector<TokenId> tokens;
  const auto add = [&](std::string_view text) {
    if (const std::optional<TokenId> token = tokenizer_.find_added(text)) tokens.push_back(*token);
  };
  std::ranges::for_each(kEndings, add);
  std::ranges::for_each(convention_->markers, add);
  return tokens;
}

}  // namespace lockstep
