#include "text/reply/json_repair.h"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <optional>

#include "base/strings.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;

constexpr size_t kMaxDepth = 100;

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
Answer quote_closes(const ReplyInput& input) {
  const size_t next = input.after_spaces(1);
  if (next == ReplyInput::kUnknown) return Answer::kNotYet;
  const std::string_view text = input.rest();
  if (next == text.size() || text.substr(0, next).find('\n') != std::string_view::npos) return Answer::kYes;
  return input.has_any({",", ":", "}", "]", " ", "\t", "\r", "\n", "</tool", "<|", "<tool"}, next);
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

bool is_json_number(std::string_view text) {
  const std::string_view digits = text.substr(text.starts_with('-') ? 1 : 0);
  const auto is_digit_at = [&](size_t i) { return i < digits.size() && digits[i] >= '0' && digits[i] <= '9'; };
  const size_t point = digits.find('.');
  if (!is_digit_at(0) || (digits[0] == '0' && is_digit_at(1))) return false;
  if (point != std::string_view::npos && !is_digit_at(point + 1)) return false;
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return end == text.end() && error == std::errc();
}

bool JsonRepair::read(ReplyInput& input, std::string& json) {
  while (place_ != Place::kDone) {
    if (input.rest().empty()) return false;
    const auto step = !quote_.empty()  ? &JsonRepair::read_string
                      : !word_.empty() ? &JsonRepair::read_word
                                       : &JsonRepair::read_structure;
    if (!(this->*step)(input, json)) return false;
  }
  return true;
}

bool JsonRepair::read_structure(ReplyInput& input, std::string& json) {
  const char c = input.rest()[0];
  const Answer gemma_quote = input.has(kGemmaQuote);
  if (gemma_quote == Answer::kNotYet) return false;
  const bool opens = c == '{' || c == '[';
  if (gemma_quote == Answer::kYes || c == '"' || c == '\'') {
    quote_ = c == '"' ? "\"" : c == '\'' ? "'" : kGemmaQuote;
    input.take(quote_.size());
    begin_item(json);
    json += '"';
  } else if (c == '<' || (opens && closers_.size() == kMaxDepth) || ((c == '}' || c == ']') && closers_.empty())) {
    close(json);
  } else if (opens && !expects_key()) {
    begin_item(json);
    json += input.take(1);
    closers_ += c == '{' ? '}' : ']';
    place_ = Place::kFirstItem;
  } else if (c == '}' || c == ']') {
    input.take(1);
    end_container(json);
  } else if (opens || c == ',' || c == ':' || kReplySpaces.find(c) != std::string_view::npos) {
    input.take(1);
  } else {
    word_ = input.take(1);
  }
  return true;
}

bool JsonRepair::read_string(ReplyInput& input, std::string& json) {
  const bool raw = quote_ == kGemmaQuote;
  append_json_escaped(json, input.take_until(std::array{quote_, raw ? quote_ : "\\"}));
  if (input.rest().empty()) return false;
  if (input.rest()[0] == '\\') return read_escape(input, json);
  const Answer closes = raw ? input.has(quote_) : quote_closes(input);
  if (closes == Answer::kNotYet) return false;
  const std::string_view quote = input.take(quote_.size());
  if (closes == Answer::kNo) {
    append_json_escaped(json, quote);
    return true;
  }
  quote_ = {};
  json += '"';
  end_item(json);
  return true;
}

bool JsonRepair::read_word(ReplyInput& input, std::string& json) {
  word_ += input.take(input.rest().find_first_of(expects_key() ? ":,}]<\n" : ",}]<\n"));
  if (input.rest().empty()) return false;
  end_word(json);
  return true;
}

void JsonRepair::begin_item(std::string& json) const {
  if (place_ == Place::kNextItem) json += ',';
}

void JsonRepair::end_item(std::string& json) {
  const bool was_key = expects_key();
  if (was_key) json += ':';
  place_ = was_key ? Place::kMemberValue : closers_.empty() ? Place::kDone : Place::kNextItem;
}

void JsonRepair::end_word(std::string& json) {
  const std::string word(trim(word_));
  const std::string lower = to_lower(word);
  word_.clear();
  begin_item(json);
  if (expects_key()) {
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
  if (!word_.empty()) end_word(json);
  if (!quote_.empty()) {
    quote_ = {};
    json += '"';
    end_item(json);
  }
  while (!closers_.empty()) end_container(json);
  if (place_ != Place::kDone) json += "null";
  place_ = Place::kDone;
}

}  // namespace lockstep
