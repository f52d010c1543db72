#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "text/bpe/readers.h"
#include "text/bpe/regex.h"

namespace lockstep {

TokenId json_token_id(const Json& value) {
  const int64_t id = value.is_number_integer() ? value.get<int64_t>() : -1;
  if (id < 0 || id >= kMaxVocabulary) fail("a token id must be a whole number below {}", kMaxVocabulary);
  return static_cast<TokenId>(id);
}

void refuse_unknown_key(std::string_view key) {
  fail("the tokenizer setting '{:.100}' is not known, and may change how text is read; if it does not, remove it", key);
}

static void refuse_unread_keys(const Field& object) {
  for (const auto& [key, value] : object.members()) {
    if (value && !value.is_known()) refuse_unknown_key(key);
  }
}

AddedToken json_added_token(const Field& entry, TokenId id) {
  AddedToken token{.text = entry["content"].string_or(""),
                   .id = id,
                   .special = entry["special"].boolean_or(false),
                   .normalized = entry["normalized"].boolean_or(false),
                   .strip_left = entry["lstrip"].boolean_or(false),
                   .strip_right = entry["rstrip"].boolean_or(false),
                   .single_word = entry["single_word"].boolean_or(false)};
  entry.ignore({"id", "__type"});
  refuse_unread_keys(entry);
  return token;
}

namespace {

// Walks JSON text without building a tree, which for a large vocabulary would take most of the start-up time.
class JsonCursor {
 public:
  explicit JsonCursor(std::string_view text) : text_(text) {}

  // The next character that is not whitespace.
  char peek() {
    for (; position_ < text_.size(); ++position_) {
      const char c = text_[position_];
      if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    }
    malformed();
  }

  // Valid until the next call.
  std::string_view read_string() {
    expect('"');
    const size_t begin = position_;
    bool has_escape = false;
    for (; position_ < text_.size() && text_[position_] != '"'; ++position_) {
      if (text_[position_] != '\\') continue;
      has_escape = true;
      ++position_;
    }
    expect('"');
    const std::string_view quoted = text_.substr(begin - 1, position_ - begin + 1);
    if (!has_escape) return quoted.substr(1, quoted.size() - 2);
    Json value = Json::parse(quoted, nullptr, false);
    if (!value.is_string()) malformed();
    return unescaped_ = std::move(value.get_ref<std::string&>());
  }

  int64_t read_integer() {
    peek();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text_.begin() + position_, text_.end(), value);
    if (error != std::errc()) malformed();
    position_ = static_cast<size_t>(end - text_.begin());
    return value;
  }

  // Moves past any value and returns its text, unchecked.
  std::string_view skip_value() {
    peek();
    const size_t begin = position_;
    for (int64_t depth = 0;;) {
      const char c = peek();
      const bool closes = c == '}' || c == ']';
      if (depth == 0 && (closes || c == ',')) return text_.substr(begin, position_ - begin);
      if (c == '"') {
        read_string();
      } else {
        depth += static_cast<int>(c == '{' || c == '[') - static_cast<int>(closes);
        ++position_;
      }
    }
  }

  // `visit(key)` must consume the member's value; `key` lasts until it reads a string.
  template <class Visit>
  void for_each_member(const Visit& visit) {
    for (bool more = open('{', '}'); more; more = advance('}')) {
      const std::string_view key = read_string();
      expect(':');
      visit(key);
    }
  }

  // `visit()` must consume the element.
  template <class Visit>
  void for_each_element(const Visit& visit) {
    for (bool more = open('[', ']'); more; more = advance(']')) visit();
  }

 private:
  void expect(char c) {
    if (peek() != c) malformed();
    ++position_;
  }

  bool open(char opener, char closer) {
    expect(opener);
    if (peek() != closer) return true;
    ++position_;
    return false;
  }

  bool advance(char closer) {
    const bool more = peek() == ',';
    expect(more ? ',' : closer);
    return more;
  }

  [[noreturn]] void malformed() const {
    if (position_ >= text_.size()) fail("the JSON text ends early; is the file truncated?");
    fail("malformed JSON at byte {}", position_);
  }

  std::string_view text_;
  size_t position_ = 0;
  std::string unescaped_;
};

std::string read_pattern(const Field& step) {
  const Field pattern = step["pattern"];
  return pattern["Regex"] ? pattern["Regex"].string() : Regex::escape(pattern["String"].string_or(""));
}

SplitBehavior read_behavior(const Field& step) {
  const std::string name = step["behavior"].string_or("Isolated");
  if (name == "Isolated") return SplitBehavior::kIsolated;
  if (name == "Removed") return SplitBehavior::kRemoved;
  if (name == "MergedWithPrevious") return SplitBehavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return SplitBehavior::kMergedWithNext;
  if (name == "Contiguous") return SplitBehavior::kContiguous;
  fail("the split behavior '{}' is not supported", name);
}

std::string prepend_scheme(const Field& metaspace) {
  if (metaspace["replacement"].string_or("") != kSpaceMark) fail("Metaspace's 'replacement' must be {}", kSpaceMark);
  const std::string scheme = metaspace["prepend_scheme"].string_or("always");
  if (!is_listed(scheme, "always first never")) fail("the 'prepend_scheme' '{:.40}' is not supported", scheme);
  metaspace.ignore({"str_rep", "split"});  // Only a pre-tokenizer splits.
  return metaspace["add_prefix_space"].boolean_or(true) ? scheme : "never";
}

void read_normalizer(const std::string& type, const Field& step, TokenizerSpec& spec) {
  using Kind = NormalizerStep::Kind;
  constexpr std::pair<std::string_view, NormalForm> kForms[] = {
      {"NFC", NormalForm::kNfc}, {"NFD", NormalForm::kNfd}, {"NFKC", NormalForm::kNfkc}, {"NFKD", NormalForm::kNfkd}};
  for (const auto& [name, form] : kForms) {
    if (type == name) return spec.normalizer.push_back({.kind = Kind::kUnicode, .form = form});
  }
  if (type == "Lowercase") {
    spec.normalizer.push_back({Kind::kLowercase});
  } else if (type == "Prepend") {
    spec.normalizer.push_back({Kind::kPrepend, "", step["prepend"].string_or("")});
  } else if (type == "Replace") {
    spec.normalizer.push_back({Kind::kReplace, read_pattern(step), step["content"].string_or("")});
  } else if (type == "Strip") {
    if (step["strip_left"].boolean_or(false)) spec.normalizer.push_back({Kind::kReplace, R"(\A\s+)"});
    if (step["strip_right"].boolean_or(false)) spec.normalizer.push_back({Kind::kReplace, R"((?<!\s)\s++\z)"});
  } else {
    fail("the normalizer '{}' is not supported", type);
  }
}

void read_pre_tokenizer(const std::string& type, const Field& step, TokenizerSpec& spec) {
  using Kind = PreTokenizerStep::Kind;
  std::vector<PreTokenizerStep>& steps = spec.pre_tokenizer;
  if (type == "Split") {
    steps.push_back({Kind::kSplit, read_pattern(step), read_behavior(step), step["invert"].boolean_or(false)});
  } else if (type == "ByteLevel") {
    spec.byte_level = true;
    if (step["add_prefix_space"].boolean_or(false)) steps.push_back({Kind::kPrefixAlways, " "});
    if (step["use_regex"].boolean_or(true)) steps.push_back({Kind::kSplit, std::string(kGpt2Pattern)});
  } else if (type == "Metaspace") {
    const std::string mark = step["replacement"].string_or("");
    const std::string scheme = prepend_scheme(step);
    steps.push_back({Kind::kReplaceSpaces, mark});
    if (scheme != "never") steps.push_back({scheme == "first" ? Kind::kPrefixFirst : Kind::kPrefixAlways, mark});
    if (step["split"].boolean_or(true)) {
      steps.push_back({Kind::kSplit, Regex::escape(mark), SplitBehavior::kMergedWithNext});
    }
  } else if (type == "Digits") {
    steps.push_back({Kind::kSplit, step["individual_digits"].boolean_or(false) ? R"(\p{N})" : R"(\p{N}+)"});
  } else if (type == "Punctuation") {
    steps.push_back({Kind::kSplit, R"([\p{P}$+<=>^`|~])", read_behavior(step)});
  } else if (type == "Whitespace") {
    steps.push_back({Kind::kSplit, R"(\w+|[^\w\s]+)", SplitBehavior::kRemoved, true});
  } else if (type == "WhitespaceSplit") {
    steps.push_back({Kind::kSplit, R"(\s+)", SplitBehavior::kRemoved});
  } else {
    fail("the pre-tokenizer '{}' is not supported", type);
  }
}

void read_post_processor(const std::string& type, const Field& step, TokenizerSpec& spec) {
  if (type == "ByteLevel") return;
  if (type != "TemplateProcessing") fail("the post-processor '{}' is not supported", type);
  std::vector<TokenId>* side = &spec.prefix;
  step.ignore({"pair", "special_tokens"});  // A model is never given a pair of texts.
  for (const Field& item : step["single"].items()) {
    if (item.has("Sequence")) side = &spec.suffix;
    const std::string name = item["SpecialToken"]["id"].string_or("");
    for (const Json& id : step["special_tokens"][name]["ids"].json()) {
      side->push_back(json_token_id(id));
      if (side->size() > 16) fail("the post-processor adds more than 16 tokens");
    }
  }
}

using StepReader = std::function<void(const std::string& type, const Field& step, TokenizerSpec& spec)>;

void read_steps(const Field& stage, const char* list_name, const StepReader& read, TokenizerSpec& spec) {
  if (!stage) return;
  const std::string type = stage["type"].string_or("");
  if (type == "Sequence") {
    for (const Field& step : stage[list_name].items()) read_steps(step, list_name, read, spec);
  } else {
    read(type, stage, spec);
  }
  // Offsets never reach a model, and the other two matter only in a pre-tokenizer, which has read them.
  if (type == "ByteLevel") stage.ignore({"trim_offsets", "add_prefix_space", "use_regex"});
  refuse_unread_keys(stage);
}

// Decoding follows from how pieces are spelt, so a decoder may only say the same, and whether to drop a leading space.
void read_decoder(const Field& decoder, TokenizerSpec& spec) {
  bool is_fused = false;
  const auto read_step = [&is_fused](const std::string& type, const Field& step, TokenizerSpec& spec) {
    if (!is_listed(type, "ByteLevel Fuse ByteFallback Replace Metaspace Strip")) {
      fail("the decoder '{}' is not supported", type);
    }
    bool fits = type == "ByteLevel" ? spec.byte_level : type == "Fuse" || type == "Strip" || !spec.byte_level;
    is_fused |= type == "Fuse" || type == "ByteLevel";
    if (type == "Replace") {
      fits &= read_pattern(step) == kSpaceMark && step["content"].string_or("") == " ";
    } else if (type == "Metaspace") {
      spec.strip_leading_space = prepend_scheme(step) != "never";
    } else if (type == "Strip") {
      const int start = step["start"].integer_or(-1);
      spec.strip_leading_space = start == 1;
      fits = is_fused && step["content"].string_or("") == " " && step["stop"].integer_or(-1) == 0 &&
             (start == 0 || start == 1);
    }
    if (!fits) fail("the decoder '{}' is not supported with these settings and this pre-tokenizer", type);
  };
  read_steps(decoder, "decoders", read_step, spec);
}

void read_vocabulary(JsonCursor& cursor, TokenizerSpec& spec) {
  if (cursor.peek() == '[') fail("the tokenizer model 'Unigram' is not supported; only BPE is");
  cursor.for_each_member([&](std::string_view piece) { spec.pieces.set(json_token_id(cursor.read_integer()), piece); });
}

void read_merges(JsonCursor& cursor, TokenizerSpec& spec) {
  cursor.for_each_element([&] {
    const size_t before = spec.merges.size();
    if (cursor.peek() == '[') {
      cursor.for_each_element([&] { spec.merges.push_back(cursor.read_string()); });
    } else if (const std::string_view merge = cursor.read_string(); merge.find(' ') != std::string_view::npos) {
      spec.merges.push_back(merge.substr(0, merge.find(' ')));
      spec.merges.push_back(merge.substr(merge.find(' ') + 1));
    }
    if (spec.merges.size() != before + 2) fail("merge {} is not two pieces", before / 2);
  });
}

// Reads an object. `read_large(key)` says whether it has consumed that member; the others are returned.
Field read_settings(JsonCursor& cursor, const char* name, const std::function<bool(std::string_view)>& read_large) {
  Json settings = Json::object();
  cursor.for_each_member([&](std::string_view passing_key) {
    const std::string key(passing_key);
    if (read_large(key)) return;
    if (settings.size() > 64) fail("{} has too many settings", name);
    settings[key] = parse_json(cursor.skip_value(), key);
  });
  return {std::move(settings), name};
}

void read_model(JsonCursor& cursor, TokenizerSpec& spec) {
  const Field settings = read_settings(cursor, "the tokenizer model", [&](std::string_view key) {
    if (key == "vocab") read_vocabulary(cursor, spec);
    if (key == "merges") read_merges(cursor, spec);
    return key == "vocab" || key == "merges";
  });
  const std::string type = settings["type"].string_or("BPE");
  if (type != "BPE") fail("the tokenizer model '{}' is not supported; only BPE is", type);
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!settings[affix].string_or("").empty()) fail("BPE with '{}' is not supported", affix);
  }
  if (settings["dropout"].real(0) != 0) fail("BPE with 'dropout', which splits words at random, is not supported");
  spec.byte_fallback = settings["byte_fallback"].boolean_or(false);
  spec.fuse_unknown = settings["fuse_unk"].boolean_or(false);
  spec.whole_words_first = settings["ignore_merges"].boolean_or(false);
  const std::string unknown = settings["unk_token"].string_or("");
  refuse_unread_keys(settings);
  for (size_t id = 0; !unknown.empty() && !spec.unknown_piece && id < spec.pieces.size(); ++id) {
    if (spec.pieces[id] == unknown) spec.unknown_piece = static_cast<TokenId>(id);
  }
}

}  // namespace

TokenizerSpec read_tokenizer_json(std::string_view text) {
  TokenizerSpec spec;
  JsonCursor cursor(text);
  const Field settings = read_settings(cursor, "the tokenizer", [&](std::string_view key) {
    if (key == "model") read_model(cursor, spec);
    return key == "model";
  });
  read_steps(settings["normalizer"], "normalizers", read_normalizer, spec);
  read_steps(settings["pre_tokenizer"], "pretokenizers", read_pre_tokenizer, spec);
  read_steps(settings["post_processor"], "processors", read_post_processor, spec);
  read_decoder(settings["decoder"], spec);
  for (const Field& entry : settings["added_tokens"].items(kMaxVocabulary)) {
    spec.added.push_back(json_added_token(entry, json_token_id(entry["id"].json())));
  }
  settings.ignore({"version", "padding", "truncation"});  // transformers pads and truncates only when a caller asks.
  refuse_unread_keys(settings);
  return spec;
}

}  // namespace lockstep
