#include <charconv>
#include <unordered_set>

#include "base/error.h"
#include "base/files.h"
#include "text/bpe/readers.h"
#include "text/json_fields.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

Json read_optional_json(const fs::path& path) { return fs::exists(path) ? read_json_file(path) : Json(); }

fs::path find_vocabulary(const fs::path& folder) {
  for (const char* name : {"tokenizer.json", "tiktoken.model"}) {
    if (fs::exists(folder / name)) return folder / name;
  }
  if (fs::exists(folder / "tokenizer.model") || fs::exists(folder / "vocab.json")) {
    fail("{} has no tokenizer.json; loading and saving its tokenizer with transformers writes one", folder.string());
  }
  fail("{} has no tokenizer.json or tiktoken.model", folder.string());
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

void read_added_tokens(const Json& config, TokenizerSpec& spec) {
  std::unordered_set<TokenId> known;
  for (const AddedToken& token : spec.added) known.insert(token.id);
  const Json& entries = json_field(config, "added_tokens_decoder");
  if (!entries.is_object()) return;
  for (const auto& [key, entry] : entries.get_ref<const Json::object_t&>()) {
    int64_t number = -1;
    std::from_chars(key.data(), key.data() + key.size(), number);
    const TokenId id = json_token_id(number);
    if (known.insert(id).second) spec.added.push_back(json_added_token(entry, id));
  }
}

std::optional<TokenId> find_token(const Json& name, const TokenizerSpec& spec) {
  const std::string text = name.is_string() ? name.get<std::string>() : json_text(name, "content");
  if (text.empty()) return std::nullopt;
  for (const AddedToken& token : spec.added) {
    if (token.text == text) return token.id;
  }
  for (size_t id = 0; id < spec.pieces.size(); ++id) {
    if (spec.pieces[id] == text) return static_cast<TokenId>(id);
  }
  return std::nullopt;
}

void read_special_tokens(const Json& config, TokenizerSpec& spec) {
  TokenizerInfo& info = spec.info;
  if (!info.bos) info.bos = find_token(json_field(config, "bos_token"), spec);
  if (!info.eos) info.eos = find_token(json_field(config, "eos_token"), spec);
  if (!info.pad) info.pad = find_token(json_field(config, "pad_token"), spec);
  if (!info.unknown) info.unknown = find_token(json_field(config, "unk_token"), spec);
}

void read_stop_tokens(const Json& config, TokenizerInfo& info) {
  // Iterating over a number visits the number.
  for (const Json& id : json_field(config, "eos_token_id")) {
    if (id.is_number_unsigned() && id < kMaxVocabulary) info.end_of_turn.push_back(json_token_id(id));
  }
}

void read_templates(const Json& config, TokenizerInfo& info) {
  for (const Json& entry : json_field(config, "chat_template")) {
    if (entry.is_string()) info.chat_template = entry.get<std::string>();
    const std::string name = json_text(entry, "name");
    if (name == "default") info.chat_template = json_text(entry, "template");
    if (name == "tool_use") info.tool_chat_template = json_text(entry, "template");
  }
}

}  // namespace

TokenizerSpec read_tokenizer_files(const fs::path& folder_or_vocabulary) {
  const bool is_folder = fs::is_directory(folder_or_vocabulary);
  const fs::path folder = is_folder ? folder_or_vocabulary : folder_or_vocabulary.parent_path();
  TokenizerSpec spec = read_vocabulary(is_folder ? find_vocabulary(folder) : folder_or_vocabulary);

  const Json config = read_optional_json(folder / "tokenizer_config.json");
  try {
    read_added_tokens(config, spec);
    read_special_tokens(config, spec);
    read_templates(config, spec.info);
  } catch (const Error& error) {
    fail("{}: {}", (folder / "tokenizer_config.json").string(), error.what());
  }
  read_special_tokens(read_optional_json(folder / "special_tokens_map.json"), spec);

  const Json model_config = read_optional_json(folder / "config.json");
  read_stop_tokens(read_optional_json(folder / "generation_config.json"), spec.info);
  read_stop_tokens(model_config, spec.info);
  read_stop_tokens(json_field(model_config, "text_config"), spec.info);

  if (spec.info.chat_template.empty()) read_templates(read_optional_json(folder / "chat_template.json"), spec.info);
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
