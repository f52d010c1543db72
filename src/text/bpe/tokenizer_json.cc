#include <algorithm>
#include <functional>

#include "base/error.h"
#include "text/bpe/known_patterns.h"
#include "text/bpe/readers.h"
#include "text/bpe/regex.h"
#include "text/json_cursor.h"
#include "text/json_fields.h"

namespace lockstep {

TokenId json_token_id(const Json& value) {
  const int64_t id = value.is_number_integer() ? value.get<int64_t>() : -1;
  if (id < 0 || id >= kMaxVocabulary) fail("a token id must be a whole number below {}", kMaxVocabulary);
  return static_cast<TokenId>(id);
}

AddedToken json_added_token(const Json& entry, TokenId id) {
  refuse_other_keys(entry, "id content special normalized lstrip rstrip single_word __type");
  return {.text = json_text(entry, "content"),
          .id = id,
          .special = json_flag(entry, "special"),
          .normalized = json_flag(entry, "normalized"),
          .strip_left = json_flag(entry, "lstrip"),
          .strip_right = json_flag(entry, "rstrip"),
          .single_word = json_flag(entry, "single_word")};
}

namespace {

// The keys that a step may have besides its type. Offsets and pairs of texts never reach a model.
void check_step_keys(const std::string& type, const Json& step) {
  constexpr std::pair<std::string_view, std::string_view> kKeys[] = {
      {"Sequence", "normalizers pretokenizers processors decoders"},
      {"Prepend", "prepend"},
      {"Replace", "pattern content"},
      {"Strip", "strip_left strip_right content start stop"},
      {"Split", "pattern behavior invert"},
      {"ByteLevel", "add_prefix_space use_regex trim_offsets"},
      {"Metaspace", "replacement str_rep prepend_scheme add_prefix_space split"},
      {"Digits", "individual_digits"},
      {"Punctuation", "behavior"},
      {"TemplateProcessing", "single pair special_tokens"},
  };
  const auto* found = std::ranges::find_if(kKeys, [&](const auto& entry) { return entry.first == type; });
  refuse_other_keys(step, found == std::end(kKeys) ? "type" : fmt::format("type {}", found->second));
}

std::string read_pattern(const Json& step) {
  const Json& pattern = json_field(step, "pattern");
  return pattern.contains("Regex") ? json_text(pattern, "Regex") : Regex::escape(json_text(pattern, "String"));
}

SplitBehavior read_behavior(const Json& step) {
  const std::string name = json_text(step, "behavior", "Isolated");
  if (name == "Isolated") return SplitBehavior::kIsolated;
  if (name == "Removed") return SplitBehavior::kRemoved;
  if (name == "MergedWithPrevious") return SplitBehavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return SplitBehavior::kMergedWithNext;
  if (name == "Contiguous") return SplitBehavior::kContiguous;
  fail("the split behavior '{}' is not supported", name);
}

std::string prepend_scheme(const Json& metaspace) {
  if (json_text(metaspace, "replacement") != kSpaceMark) fail("Metaspace's 'replacement' must be {}", kSpaceMark);
  const std::string scheme = json_text(metaspace, "prepend_scheme", "always");
  if (!is_listed(scheme, "always first never")) fail("the 'prepend_scheme' '{:.40}' is not supported", scheme);
  return json_flag(metaspace, "add_prefix_space", true) ? scheme : "never";
}

void read_normalizer(const std::string& type, const Json& step, TokenizerSpec& spec) {
  using Kind = NormalizerStep::Kind;
  constexpr std::pair<std::string_view, NormalForm> kForms[] = {
      {"NFC", NormalForm::kNfc}, {"NFD", NormalForm::kNfd}, {"NFKC", NormalForm::kNfkc}, {"NFKD", NormalForm::kNfkd}};
  for (const auto& [name, form] : kForms) {
    if (type == name) return spec.normalizer.push_back({.kind = Kind::kUnicode, .form = form});
  }
  if (type == "Lowercase") {
    spec.normalizer.push_back({Kind::kLowercase});
  } else if (type == "Prepend") {
    spec.normalizer.push_back({Kind::kPrepend, "", json_text(step, "prepend")});
  } else if (type == "Replace") {
    spec.normalizer.push_back({Kind::kReplace, read_pattern(step), json_text(step, "content")});
  } else if (type == "Strip") {
    if (json_flag(step, "strip_left")) spec.normalizer.push_back({Kind::kReplace, R"(\A\s+)"});
    if (json_flag(step, "strip_right")) spec.normalizer.push_back({Kind::kReplace, R"((?<!\s)\s++\z)"});
  } else {
    fail("the normalizer '{}' is not supported", type);
  }
}

void read_pre_tokenizer(const std::string& type, const Json& step, TokenizerSpec& spec) {
  using Kind = PreTokenizerStep::Kind;
  std::vector<PreTokenizerStep>& steps = spec.pre_tokenizer;
  if (type == "Split") {
    steps.push_back({Kind::kSplit, read_pattern(step), read_behavior(step), json_flag(step, "invert")});
  } else if (type == "ByteLevel") {
    spec.byte_level = true;
    if (json_flag(step, "add_prefix_space")) steps.push_back({Kind::kPrefixAlways, " "});
    if (json_flag(step, "use_regex", true)) steps.push_back({Kind::kSplit, std::string(kGpt2Pattern)});
  } else if (type == "Metaspace") {
    const std::string mark = json_text(step, "replacement");
    const std::string scheme = prepend_scheme(step);
    steps.push_back({Kind::kReplaceSpaces, mark});
    if (scheme != "never") steps.push_back({scheme == "first" ? Kind::kPrefixFirst : Kind::kPrefixAlways, mark});
    if (json_flag(step, "split", true)) {
      steps.push_back({Kind::kSplit, Regex::escape(mark), SplitBehavior::kMergedWithNext});
    }
  } else if (type == "Digits") {
    steps.push_back({Kind::kSplit, json_flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)"});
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

void read_post_processor(const std::string& type, const Json& step, TokenizerSpec& spec) {
  if (type == "ByteLevel") return;
  if (type != "TemplateProcessing") fail("the post-processor '{}' is not supported", type);
  std::vector<TokenId>* side = &spec.prefix;
  for (const Json& item : json_field(step, "single")) {
    if (item.contains("Sequence")) side = &spec.suffix;
    const std::string name = json_text(json_field(item, "SpecialToken"), "id");
    for (const Json& id : json_field(json_field(json_field(step, "special_tokens"), name.c_str()), "ids")) {
      side->push_back(json_token_id(id));
      if (side->size() > 16) fail("the post-processor adds more than 16 tokens");
    }
  }
}

using StepReader = std::function<void(const std::string& type, const Json& step, TokenizerSpec& spec)>;

void read_steps(const Json& stage, const char* list_name, const StepReader& read, TokenizerSpec& spec) {
  if (stage.is_null()) return;
  const std::string type = json_text(stage, "type");
  if (type == "Sequence") {
    for (const Json& step : json_field(stage, list_name)) read_steps(step, list_name, read, spec);
  } else {
    read(type, stage, spec);
  }
  check_step_keys(type, stage);
}

// Decoding follows from how pieces are spelt, so a decoder may only say the same, and whether to drop a leading space.
void read_decoder(const Json& decoder, TokenizerSpec& spec) {
  bool is_fused = false;
  const auto read_step = [&is_fused](const std::string& type, const Json& step, TokenizerSpec& spec) {
    if (!is_listed(type, "ByteLevel Fuse ByteFallback Replace Metaspace Strip")) {
      fail("the decoder '{}' is not supported", type);
    }
    bool fits = type == "ByteLevel" ? spec.byte_level : type == "Fuse" || type == "Strip" || !spec.byte_level;
    is_fused |= type == "Fuse" || type == "ByteLevel";
    if (type == "Replace") {
      fits &= read_pattern(step) == kSpaceMark && json_text(step, "content") == " ";
    } else if (type == "Metaspace") {
      spec.strip_leading_space = prepend_scheme(step) != "never";
    } else if (type == "Strip") {
      spec.strip_leading_space = json_field(step, "start") == 1;
      fits = is_fused && json_text(step, "content") == " " && json_field(step, "stop") == 0 &&
             (spec.strip_leading_space || json_field(step, "start") == 0);
    }
    if (!fits) fail("the decoder '{}' is not supported with these settings and this pre-tokenizer", type);
  };
  read_steps(decoder, "decoders", read_step, spec);
}

void read_vocabulary(JsonCursor& cursor, TokenizerSpec& spec) {
  if (cursor.peek() == '[') fail("the tokenizer model 'Unigram' is not supported; only BPE is");
  cursor.for_each_member([&](std::string_view piece) {
    const int64_t id = cursor.read_integer();
    if (id < 0 || id >= kMaxVocabulary) fail("a token id must be a whole number below {}", kMaxVocabulary);
    spec.pieces.set(static_cast<size_t>(id), piece);
  });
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

void read_model(JsonCursor& cursor, TokenizerSpec& spec) {
  Json settings = Json::object();
  cursor.for_each_member([&](std::string_view key) {
    if (key == "vocab") return read_vocabulary(cursor, spec);
    if (key == "merges") return read_merges(cursor, spec);
    if (settings.size() > 64) fail("the tokenizer model has too many settings");
    const std::string name(key);
    settings[name] = parse_json(cursor.skip_value(), name);
  });
  const std::string type = json_text(settings, "type", "BPE");
  if (type != "BPE") fail("the tokenizer model '{}' is not supported; only BPE is", type);
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!json_text(settings, affix).empty()) fail("BPE with '{}' is not supported", affix);
  }
  refuse_other_keys(
      settings,
      "type continuing_subword_prefix end_of_word_suffix dropout byte_fallback fuse_unk ignore_merges unk_token");
  const Json& dropout = json_field(settings, "dropout");
  if (!dropout.is_null() && dropout != 0) fail("BPE with 'dropout', which splits words at random, is not supported");
  spec.byte_fallback = json_flag(settings, "byte_fallback");
  spec.fuse_unknown = json_flag(settings, "fuse_unk");
  spec.whole_words_first = json_flag(settings, "ignore_merges");
  const std::string unknown = json_text(settings, "unk_token");
  for (size_t id = 0; !unknown.empty() && !spec.unknown_piece && id < spec.pieces.size(); ++id) {
    if (spec.pieces[id] == unknown) spec.unknown_piece = static_cast<TokenId>(id);
  }
}

}  // namespace

TokenizerSpec read_tokenizer_json(std::string_view text) {
  TokenizerSpec spec;
  Json decoder;
  JsonCursor cursor(text);
  cursor.for_each_member([&](std::string_view key) {
    if (key == "model") return read_model(cursor, spec);
    const std::string name(key);
    const Json value = parse_json(cursor.skip_value(), name);
    if (name == "normalizer") read_steps(value, "normalizers", read_normalizer, spec);
    if (name == "pre_tokenizer") read_steps(value, "pretokenizers", read_pre_tokenizer, spec);
    if (name == "post_processor") read_steps(value, "processors", read_post_processor, spec);
    if (name == "decoder") decoder = value;
    // transformers pads and truncates only when a caller asks.
    constexpr std::string_view kKeys =
        "normalizer pre_tokenizer post_processor decoder added_tokens version padding truncation";
    if (!value.is_null() && !is_listed(name, kKeys)) refuse_unknown_key(name);
    if (name != "added_tokens") return;
    for (const Json& entry : value)
      spec.added.push_back(json_added_token(entry, json_token_id(json_field(entry, "id"))));
  });
  read_decoder(decoder, spec);
  return spec;
}

}  // namespace lockstep
