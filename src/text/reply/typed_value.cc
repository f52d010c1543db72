#include "text/reply/typed_value.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/strings.h"
#include "text/reply/call_markers.h"

namespace lockstep {
namespace {

constexpr size_t kLongestLiteral = std::string_view("false").size();
// A longer value is not taken for what selects a branch of a schema.
constexpr size_t kMaxSelectorBytes = 256;

// `text` is a JSON number.
bool is_whole_number(std::string_view text) {
  if (text.find_first_of(".eE") == std::string_view::npos) return true;
  double value = 0;
  return std::from_chars(text.begin(), text.end(), value).ec == std::errc() && value == std::trunc(value);
}

std::string_view without_spaces(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kReplySpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kReplySpaces) + 1);
}

// Takes off a code fence, or else quotes.
std::string unwrapped(std::string_view text) {
  if (text.starts_with(kCodeFence) && text.ends_with(kCodeFence) && text.find('\n') != std::string_view::npos) {
    text.remove_suffix(kCodeFence.size());
    return std::string(trim(text.substr(text.find('\n'))));
  }
  const bool is_quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0];
  if (!is_quoted) return std::string(text);
  return unquote_json(text).value_or(std::string(text.substr(1, text.size() - 2)));
}

}  // namespace

TypedValue::TypedValue(SchemaTypes types, Spelling spelling) : types_(std::move(types)), spelling_(spelling) {
  if (types_.is_unspecified()) {
    types_.string = true;
    const bool is_text = spelling == Spelling::kLenient && types_.describes_string;
    types_.number = types_.fraction = types_.boolean = types_.null = types_.object = types_.array = !is_text;
  }
  if (types_.boolean || types_.null) longest_word_ = kLongestLiteral;
  for (const std::string_view choice : types_.choices) longest_word_ = std::max(longest_word_, choice.size() + 2);
}

bool TypedValue::may_be_other_than_text() const {
  if (!types_.string || (first_ == '{' && types_.object) || (first_ == '[' && types_.array)) return true;
  if (visible_ == 0) return longest_word_ > 0 || types_.number || types_.object || types_.array;
  return visible_ <= longest_word_ || (types_.number && is_numeric_);
}

void TypedValue::append(std::string_view text, std::string& json) {
  std::string released;
  if (!is_string_ && !container_) {
    held_ += text;
    for (const char byte : text) {
      if (kReplySpaces.find(byte) != std::string_view::npos) continue;
      if (visible_++ == 0) first_ = byte;
      is_numeric_ &= std::string_view("0123456789+-.eE").find(byte) != std::string_view::npos;
    }
    if (!types_.string && (first_ == '{' || first_ == '[') && (types_.object || types_.array)) {
      container_.emplace();
    } else if (may_be_other_than_text()) {
      return;
    } else {
      is_string_ = true;
      json += '"';
    }
    text = released = std::move(held_);
  }
  if (is_string_) return append_json_escaped(json, text);
  container_text_.append(text);
  container_->read(container_text_, json);
}

bool TypedValue::is_choice(std::string_view text) const {
  return std::find(types_.choices.begin(), types_.choices.end(), text) != types_.choices.end();
}

std::optional<std::string> TypedValue::exact_value() const {
  if (is_choice(held_)) return quote_json(held_);
  const std::string_view text = without_spaces(held_);
  if ((types_.object && first_ == '{') || (types_.array && first_ == '[')) {
    return is_valid_json(text) ? std::optional(repair_json(text)) : std::nullopt;
  }
  const bool is_number =
      types_.number && is_json_number(text) && (types_.fraction || !types_.string || is_whole_number(text));
  const bool is_literal = (types_.null && text == "null") || (types_.boolean && (text == "true" || text == "false"));
  return is_number || is_literal ? std::optional(to_lower(text)) : std::nullopt;
}

std::optional<std::string> TypedValue::repaired_value() const {
  const std::string_view bare = without_spaces(held_);
  const std::string text = types_.string && !types_.only_choices ? std::string(bare) : unwrapped(bare);
  if (types_.only_choices && is_choice(text)) return quote_json(text);
  // Where no string will do, any other type is nearer to what the model meant.
  const bool takes_any = !types_.string;
  const std::string lower = to_lower(text);
  if (((types_.null || takes_any) && (text == "null" || text == "None")) || (takes_any && text.empty())) return "null";
  if ((types_.boolean || takes_any) && (lower == "true" || lower == "false")) return lower;
  if (takes_any && is_json_number(text)) return lower;
  if (takes_any && ((types_.object && text.starts_with('{')) || (types_.array && text.starts_with('[')))) {
    return repair_json(text);
  }
  return std::nullopt;
}

void TypedValue::close(std::string& json) {
  if (is_string_) {
    json += '"';
  } else if (container_) {
    container_text_.end();
    container_->read(container_text_, json);
  } else {
    std::optional<std::string> value = exact_value();
    if (!value && spelling_ == Spelling::kLenient) value = repaired_value();
    json += value ? *value : quote_json(held_);
  }
}

void TypedArguments::begin_value(std::string key, std::string& json) {
  json.append(std::exchange(is_empty_, false) ? "{" : ",").append(quote_json(key)) += ':';
  value_.emplace(types_.of(key, ruled_out_), spelling_);
  key_ = std::move(key);
  written_.clear();
}

void TypedArguments::append(std::string_view text, std::string& json) {
  const size_t before = json.size();
  value_->append(text, json);
  if (written_.size() <= kMaxSelectorBytes) written_.append(json, before);
}

void TypedArguments::end_value(std::string& json) {
  const size_t before = json.size();
  value_->close(json);
  value_.reset();
  written_.append(json, before);
  if (written_.size() <= kMaxSelectorBytes) types_.rule_out(key_, written_, ruled_out_);
}

void TypedArguments::close(std::string& json) {
  if (value_) end_value(json);
  json += is_empty_ ? "{}" : "}";
}

}  // namespace lockstep
