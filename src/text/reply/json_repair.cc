#include "text/reply/json_repair.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/reply/lookahead.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

constexpr size_t kMaxDepth = kMaxJsonNesting - 1;
constexpr std::string_view kTripleQuote = R"(""")";

std::optional<unsigned> unicode_escape(std::string_view text) {
  unsigned code = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return std::nullopt;
  return std::from_chars(&text[2], text.data() + 6, code, 16).ptr == text.data() + 6 ? std::optional(code)
                                                                                     : std::nullopt;
}

// The input is at a backslash. False if more input is needed.
bool read_escape(ReplyInput& input, std::string& json) {
  const std::string_view text = input.rest();
  const auto lacks = [&](size_t size) { return text.size() < size && !input.ended(); };
  if (lacks(2) || (text.starts_with("\\u") && lacks(6))) return false;
  const std::optional<unsigned> code = unicode_escape(text);
  if (code && *code >= 0xD800 && *code <= 0xDFFF) {
    if (lacks(12)) return false;
    const bool paired = *code < 0xDC00 && (unicode_escape(text.substr(6)).value_or(0) & 0xFC00U) == 0xDC00;
    const std::string_view escape = input.take(paired ? 12 : 6);
    json += paired ? escape : "\uFFFD";
  } else if (code || (text.size() > 1 && std::string_view("\"\\/bfnrt").find(text[1]) != std::string_view::npos)) {
    json += input.take(code ? 6 : 2);
  } else if (text.starts_with("\\'")) {
    json += input.take(2).substr(1);
  } else {
    append_json_escaped(json, input.take(1));
  }
  return true;
}

// A quote ends its string only if something that can follow a string comes next.
Answer quote_closes(const ReplyInput& input, size_t quote_size, bool has_keywords) {
  Lookahead look(input, quote_size);
  look.skip_spaces();
  if (look.at_end() || look.since(0).find('\n') != std::string_view::npos) return look.answer(true);
  if (look.at_one_of(",:}] \t\r\n") || look.at_any({"</tool", "</function", "<|", "<tool", kCodeFence})) {
    return look.answer(true);
  }
  if (has_keywords && look.at("=")) return look.answer(true);
  // Code in a string is full of ").
  if (!look.skip(")")) return look.answer(false);
  look.skip_spaces();
  return look.answer(has_keywords || look.at_any(wrapper_closers()));
}

// The closing quote that goes with the opening one which is next. Empty if none is.
std::string_view skip_opening_quote(Lookahead& look) {
  for (const std::string_view quote : {kGemmaQuote, kTripleQuote, std::string_view("\""), std::string_view("'")}) {
    if (look.skip(quote)) return quote;
  }
  return look.skip("\u201C") ? "\u201D" : "";
}

}  // namespace

void append_json_escaped(std::string& json, std::string_view text) {
  for (const char c : text) {
    if (const size_t index = std::string_view("\"\\\n\r\t").find(c); index != std::string_view::npos) {
      json += {'\\', "\"\\nrt"[index]};
    } else if (static_cast<unsigned char>(c) < 0x20) {
      json += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      json += c;
    }
  }
}

std::string quote_json(std::string_view text) {
  std::string json = "\"";
  append_json_escaped(json, text);
  return json + '"';
}

std::optional<std::string> unquote_json(std::string_view json) {
  return string_member(fmt::format("{{\"text\":{}}}", json), "text");
}

bool is_valid_json(std::string_view text) {
  try {
    parse_json(text, "an argument", kMaxJsonNesting - 1);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool is_json_number(std::string_view text) {
  return text.find_first_not_of("0123456789+-.eE") == std::string_view::npos && Json::accept(text);
}

std::string repair_json(std::string_view text) {
  ReplyInput input{std::string(text)};
  std::string json;
  JsonRepair().read(input, json);
  return json;
}

void JsonRepair::open_object(char bracket, std::string& json) {
  has_keywords_ = bracket != '{';
  open_container('}', json);
}

bool JsonRepair::read(ReplyInput& input, std::string& json) {
  while (place_ != Place::kDone) {
    if (input.rest().empty()) {
      if (input.ended()) close(json);
      return input.ended();
    }
    const auto step = !quote_.empty()  ? &JsonRepair::read_string
                      : !word_.empty() ? &JsonRepair::read_word
                                       : &JsonRepair::read_structure;
    if (!(this->*step)(input, json)) return false;
  }
  return true;
}

bool JsonRepair::read_structure(ReplyInput& input, std::string& json) {
  const char c = input.rest()[0];
  Lookahead look(input);
  const std::string_view quote = skip_opening_quote(look);
  const bool is_markup = quote.empty() && look.at_any({"<", kCodeFence});
  if (look.answer(true) == Answer::kNotYet) return false;
  const bool opens = c == '{' || c == '[' || (c == '(' && !expects_key());
  const bool closes = c == '}' || c == ']' || c == ')';
  if (!quote.empty()) {
    quote_ = quote;
    is_closed_later_ = false;
    input.take(look.position());
    begin_item(json);
    json += '"';
  } else if (is_markup || (opens && closers_.size() == kMaxDepth) || (closes && closers_.empty())) {
    close(json);
  } else if (opens && !expects_key()) {
    input.take(1);
    open_container(c == '{' ? '}' : ']', json);
  } else if (closes) {
    input.take(1);
    end_container(json);
  } else if (opens || c == ',' || c == ':' || (c == '=' && place_ == Place::kMemberValue) ||
             kReplySpaces.find(c) != std::string_view::npos) {
    input.take(1);
  } else {
    word_ = input.take(1);
    word_depth_ = 0;
  }
  return true;
}

// Whether the string lacks its closing quote, and the call's own closing brackets and tag follow.
Answer JsonRepair::ends_unclosed(const ReplyInput& input) {
  if (is_closed_later_) return Answer::kNo;
  Lookahead look(input);
  look.skip_one_of("\"'");
  const std::string expected =
      std::string(closers_.rbegin(), closers_.rend()) + (enclosure_ == Enclosure::kNone ? "" : "}");
  size_t closed = 0;
  for (look.skip_spaces(); closed < expected.size(); look.skip_spaces()) {
    const bool is_outermost = has_keywords_ && closed + 1 == closers_.size();
    if (!look.skip_one_of(is_outermost ? ")]}" : std::string_view(expected).substr(closed, 1))) break;
    ++closed;
  }
  const bool is_last = closed == expected.size() && (look.at_end() || look.at(kCodeFence));
  const Answer ends =
      look.answer(is_last || look.at_any({"</tool", "<tool_call|>", "<|tool_call_end|>", "</function>"}));
  if (ends != Answer::kYes) return ends;
  // Only the rest of the reply tells a slip from a quotation, so the string stops streaming here.
  if (!input.ended()) return Answer::kNotYet;
  is_closed_later_ = is_closed_later(input);
  return is_closed_later_ ? Answer::kNo : Answer::kYes;
}

// Whether the next quote closes a string, and does not open one in a later call.
bool JsonRepair::is_closed_later(const ReplyInput& input) const {
  const std::string_view text = input.rest();
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\\' && quote_ != kGemmaQuote) {
      ++at;
    } else if (text.substr(at).starts_with(quote_)) {
      const size_t next = text.find_first_not_of(kReplySpaces, at + quote_.size());
      return next == std::string_view::npos || std::string_view(",:}])").find(text[next]) != std::string_view::npos;
    }
  }
  return false;
}

bool JsonRepair::read_string(ReplyInput& input, std::string& json) {
  const bool is_raw = quote_ == kGemmaQuote;
  const std::array<std::string_view, 9> stops = {quote_, is_raw ? quote_ : "\\", "<", "\n", "}", "]", ")", "\"", "'"};
  append_json_escaped(json, input.take_until(stops));
  if (input.rest().empty()) return true;
  if (!is_raw && input.rest()[0] == '\\') return read_escape(input, json);
  // Gemma closes some strings with its own quote that it has opened with another.
  for (const std::string_view quote : {kGemmaQuote, quote_}) {
    Answer closes = input.has(quote);
    if (closes == Answer::kYes && quote != kGemmaQuote) closes = quote_closes(input, quote.size(), has_keywords_);
    if (closes == Answer::kNotYet) return false;
    if (closes == Answer::kNo) continue;
    input.take(quote.size());
    end_string(json);
    return true;
  }
  const Answer ends = ends_unclosed(input);
  if (ends == Answer::kNotYet) return false;
  if (ends == Answer::kNo) {
    append_json_escaped(json, input.take(input.has(quote_) == Answer::kYes ? quote_.size() : 1));
    return true;
  }
  if (input.rest()[0] == '"' || input.rest()[0] == '\'') input.take(1);
  end_string(json);
  return true;
}

bool JsonRepair::read_word(ReplyInput& input, std::string& json) {
  word_ += input.take(input.rest().find_first_of(expects_key() ? ":=,}]()<\n" : ",}]()<\n"));
  if (input.rest().empty()) return true;
  const char c = input.rest()[0];
  Lookahead look(input);
  // The word is a string whose opening quote is missing.
  const bool is_string = look.skip(kGemmaQuote) && (expects_key() || look.at_one_of(",}])"));
  look.move_to(0);
  bool ends = c != '(' && (c != ')' || (word_depth_ == 0 && (has_keywords_ || !expects_key())));
  if (c == '<') ends = look.at_any({"</", "<|", "<tool"});
  if (c == '=') ends = has_keywords_ || (look.skip("=") && (look.at_one_of("\"'") || look.at(kGemmaQuote)));
  if (look.answer(true) == Answer::kNotYet) return false;
  if (is_string) input.take(kGemmaQuote.size());
  if (ends) {
    end_word(json, is_string);
  } else {
    word_depth_ = std::max(0, word_depth_ + (c == '(' ? 1 : c == ')' ? -1 : 0));
    word_ += input.take(1);
  }
  return true;
}

void JsonRepair::open_container(char closer, std::string& json) {
  begin_item(json);
  json += closer == '}' ? '{' : '[';
  closers_ += closer;
  place_ = Place::kFirstItem;
}

void JsonRepair::begin_item(std::string& json) const {
  if (place_ == Place::kNextItem) json += ',';
}

void JsonRepair::end_item(std::string& json) {
  const bool was_key = expects_key();
  if (was_key) json += ':';
  place_ = was_key ? Place::kMemberValue : closers_.empty() ? Place::kDone : Place::kNextItem;
}

void JsonRepair::end_string(std::string& json) {
  quote_ = {};
  json += '"';
  end_item(json);
}

void JsonRepair::end_word(std::string& json, bool is_string) {
  const std::string word(trim(word_));
  const std::string lower = to_lower(word);
  word_.clear();
  begin_item(json);
  if (is_string || expects_key()) {
    json += quote_json(word);
  } else if (lower == "true" || lower == "false" || lower == "null" || is_json_number(word)) {
    json += lower;
  } else {
    json += word == "None" ? "null" : quote_json(word);
  }
  end_item(json);
}

void JsonRepair::end_container(std::string& json) {
  if (place_ == Place::kMemberValue) json += "null";
  json += closers_.back();
  closers_.pop_back();
  place_ = closers_.empty() ? Place::kDone : Place::kNextItem;
}

void JsonRepair::close(std::string& json) {
  if (!word_.empty()) end_word(json, false);
  if (!quote_.empty()) end_string(json);
  while (!closers_.empty()) end_container(json);
  if (place_ != Place::kDone) json += "null";
  place_ = Place::kDone;
}

}  // namespace lockstep
