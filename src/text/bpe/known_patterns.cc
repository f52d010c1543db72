#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "text/bpe/readers.h"

namespace lockstep {
namespace {

struct Family {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // Each splits the words of the one before.
  bool whole_words_first = false;
  bool nfc = false;
};

constexpr std::string_view kContractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr std::string_view kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

// GPT-4's pattern, with a choice of what counts as a letter and how digits group.
std::string gpt4_style(std::string_view letters, std::string_view digits) {
  return fmt::format(R"({0}|[^\r\n\p{{L}}\p{{N}}]?[{1}]+|{2}| ?[^\s{1}\p{{N}}]+[\r\n]*|{3})", kContractions, letters,
                     digits, kSpaces);
}

// GPT-4o's pattern, which also splits where lower case turns to upper.
std::string o200k_style(std::string_view suffix, std::string_view digits, std::string_view after_symbols,
                        std::string_view letter_condition = "") {
  const std::string upper = fmt::format(R"([\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{}])", letter_condition);
  const std::string lower = fmt::format(R"([\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{}])", letter_condition);
  return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+{5}*|{6})", R"([^\r\n\p{L}\p{N}]?)",
                     upper, lower, suffix, digits, after_symbols, kSpaces);
}

std::vector<Family> families() {
  const std::string gpt2(kGpt2Pattern);
  const std::string llama3 = gpt4_style(R"(\p{L})", R"(\p{N}{1,3})");
  const std::string qwen2 = gpt4_style(R"(\p{L})", R"(\p{N})");
  const std::string contraction = std::string(kContractions) + "?";
  const std::string o200k = o200k_style(contraction, R"(\p{N}{1,3})", R"([\r\n/])");
  const std::string early_deepseek_cjk = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";
  const std::string bloom = " ?[^(\\s|.,!?…。，、।۔،)]+";
  return {
      {.names = {"gpt-2", "phi-2", "jais", "trillion", "granite-docling", "gigachat", "mellum", "exaone4", "a.x-4.0"},
       .patterns = {gpt2}},
      {.names = {"mpt", "olmo"}, .patterns = {gpt2}, .nfc = true},
      {.names = {"smollm", "starcoder", "refact", "codeshell", "exaone", "minerva-7b", "mellum2"},
       .patterns = {R"(\p{N})", gpt2}},
      {.names = {"command-r"}, .patterns = {R"(\p{N})", gpt2}, .nfc = true},
      {.names = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "midm-2.0", "glm4", "glm5"},
       .patterns = {llama3},
       .whole_words_first = true},
      {.names = {"dbrx", "smaug-bpe", "chatglm-bpe"}, .patterns = {llama3}},
      {.names = {"qwen2", "deepseek-r1-qwen", "megrez"}, .patterns = {qwen2}, .nfc = true},
      {.names = {"stablelm2", "hunyuan", "solar-open", "grok-2"}, .patterns = {qwen2}},
      {.names = {"qwen35"}, .patterns = {gpt4_style(R"(\p{L}\p{M})", R"(\p{N})")}, .nfc = true},
      {.names = {"gpt-4o", "llama4"}, .patterns = {o200k}, .whole_words_first = true},
      {.names = {"minimax-m2"}, .patterns = {o200k}, .nfc = true},
      {.names = {"tekken", "pixtral"},
       .patterns = {o200k_style("", R"(\p{N})", R"([\r\n/])")},
       .whole_words_first = true},
      {.names = {"kimi-k2"},
       .patterns = {R"(\p{Han}+|)" + o200k_style(contraction, R"(\p{N}{1,3})", R"([\r\n])", R"(&&[^\p{Han}])")},
       .whole_words_first = true},
      {.names = {"deepseek-v3", "hunyuan-dense", "joyai-llm"},
       .patterns = {R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u30FF]+",
                    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" +
                        std::string(kSpaces)}},
      {.names = {"deepseek-coder"},
       .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", early_deepseek_cjk, R"(\p{N})"}},
      {.names = {"deepseek-llm"},
       .patterns = {R"([\r\n])", R"(\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{1D400}-\x{1D7FF}]]+)",
                    "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+", R"(\s+$)", early_deepseek_cjk,
                    R"(\p{N})"}},
      {.names = {"falcon"}, .patterns = {R"([\p{P}$+<=>^~|`]+)", gpt2, "[0-9][0-9][0-9]"}},
      {.names = {"bloom", "poro-chat", "gpt3-finnish"}, .patterns = {bloom}},
      {.names = {"viking"}, .patterns = {bloom, R"(\p{N})"}},
  };
}

}  // namespace

void apply_named_pre_tokenizer(std::string_view name, TokenizerSpec& spec) {
  for (const Family& family : families()) {
    if (std::find(family.names.begin(), family.names.end(), name) == family.names.end()) continue;
    for (const std::string& pattern : family.patterns) {
      spec.pre_tokenizer.push_back({PreTokenizerStep::Kind::kSplit, pattern});
    }
    if (family.nfc) spec.normalizer.push_back({NormalizerStep::Kind::kUnicode});
    spec.whole_words_first = family.whole_words_first;
    return;
  }
  fail("the pre-tokenizer '{}' is not supported; the model's Hugging Face folder describes its own and may load", name);
}

std::vector<std::string_view> distinct_pre_tokenizer_names() {
  std::vector<std::string_view> names;
  for (const Family& family : families()) names.push_back(family.names.front());
  return names;
}

}  // namespace lockstep
