#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"
#include "base/text_encoding.h"
#include "text/bpe/readers.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

Field read_optional(const fs::path& path) {
  return fs::exists(path) ? Field::read(path) : Field(Json::object(), path.string());
}

fs::path find_vocabulary(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tiktoken.model"}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  if (fs::exists(folder / "tokenizer.model") || fs::exists(folder / "vocab.json")) {
    fail("{} has no tokenizer.json; loading and saving its tokenizer with transformers writes one", folder.string());
  }
  fail("{} has no tokenizer.json or tiktoken.model", folder.string());
}

// A tiktoken.model, whose lines are a token in Base64 and its rank. Kimi's split pattern is assumed.
TokenizerSpec read_tiktoken_vocabulary(std::string_view text) {
  TokenizerSpec spec;
  spec.byte_level = true;
  apply_named_pre_tokenizer("kimi-k2", spec);
  size_t line_number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++line_number;
    line = trim(line);
    if (line.empty()) continue;
    const size_t space = line.find(' ');
    const auto bytes = decode_base64(line.substr(0, space));
    const int rank = space == std::string_view::npos ? -1 : whole_number(line.substr(space + 1)).value_or(-1);
    if (!bytes || rank < 0 || rank >= kMaxVocabulary) fail("line {} is not a Base64 token and its rank", line_number);
    spec.pieces.set(static_cast<size_t>(rank), spell_bytes(*bytes));
  }
  for (size_t rank = 0; rank < spec.pieces.size(); ++rank) spec.scores.push_back(-static_cast<float>(rank));
  return spec;
}

TokenizerSpec read_vocabulary(const fs::path& path) {
  const std::string text = read_text_file(path, LineEnds::kKeep);
  refuse_lfs_pointer(path, text);
  try {
    return path.extension() == ".model" ? read_tiktoken_vocabulary(text) : read_tokenizer_json(text);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

// Before added_tokens_decoder came, special_tokens_map.json had the last word on special tokens.
void read_configs(const fs::path& folder, const Field& model_config, TokenizerSpec& spec) {
  const fs::path path = folder / "tokenizer_config.json";
  Json config = read_optional(path).json();
  for (const auto& [key, value] : read_optional(folder / "special_tokens_map.json").members()) {
    const bool names_tokens = key.ends_with("_token") || key.ends_with("_special_tokens");
    if (names_tokens && !(config.contains("added_tokens_decoder") && config.contains(key))) config[key] = value.json();
  }
  const std::string model_type = model_config["model_type"].string_or("");
  try {
    read_tokenizer_config({std::move(config), "the tokenizer"}, model_type, spec);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

void read_stop_tokens(const Field& config, TokenizerInfo& info) {
  // Iterating over a number visits the number.
  for (const Json& id : config["eos_token_id"].json()) {
    if (id.is_number() && id >= 0 && id < kMaxVocabulary) info.end_of_turn.push_back(id.get<TokenId>());
  }
}

}  // namespace

TokenizerSpec read_tokenizer_files(const fs::path& folder_or_vocabulary) {
  const bool is_folder = fs::is_directory(folder_or_vocabulary);
  const fs::path folder = is_folder ? folder_or_vocabulary : folder_or_vocabulary.parent_path();
  TokenizerSpec spec = read_vocabulary(is_folder ? find_vocabulary(folder) : folder_or_vocabulary);

  const Field model_config = read_optional(folder / "config.json");
  read_configs(folder, model_config, spec);
  read_stop_tokens(read_optional(folder / "generation_config.json"), spec.info);
  read_stop_tokens(model_config, spec.info);
  read_stop_tokens(model_config["text_config"], spec.info);

  if (spec.info.chat_template.empty()) read_chat_templates(read_optional(folder / "chat_template.json"), spec.info);
  if (const fs::path path = folder / "chat_template.jinja"; fs::exists(path)) {
    spec.info.chat_template = read_text_file(path);
  }
  // The first is the hub's stand-in for a template that it could not fetch, and refuses every request.
  for (const char* name : {"tool_use.jinja.missing", "tool_use.jinja"}) {
    const fs::path path = folder / "additional_chat_templates" / name;
    if (fs::exists(path)) spec.info.tool_chat_template = read_text_file(path);
  }
  return spec;
}

}  // namespace lockstep
