#include "text/reply/reply_output.h"

#include <algorithm>

#include "base/error.h"
#include "text/reply/reply_input.h"

namespace lockstep {

using Kind = ReplyEvent::Kind;

ReplyOutput::ReplyOutput(const ReplyFormat& format, const ReplyRules& rules, const StopStrings& stop_strings)
    : format_(format), rules_(rules), stops_(stop_strings) {
  if (rules.form == ReplyRules::Form::kFree) return;
  stops_.stop_only_where([this](size_t position) { return position < is_complete_.size() && is_complete_[position]; });
  if (!rules.match_answer) return;
  answer_ = rules.match_answer();
  answer_->append(format.prefill);
  if (rules.form == ReplyRules::Form::kText && !stop_strings.patterns().empty()) {
    is_complete_.push_back(answer_->fault().empty());
  }
}

void ReplyOutput::end_prefill(size_t unread) {
  in_prefill_ = false;
  prefilled_ = spaces_.size() + unread;
}

void ReplyOutput::emit(Kind kind, std::string_view text) {
  if (text.empty() && kind != Kind::kCallEnd) return;
  const bool is_call = kind != Kind::kReasoning && kind != Kind::kContent;
  if (is_call && drops_call_) return;
  if (!events_.empty() && events_.back().kind == kind) {
    events_.back().text += text;
  } else {
    events_.push_back({kind, std::string(text), is_call ? call_count_ - 1 : 0});
  }
}

std::string ReplyOutput::with_held_spaces(std::string_view text) {
  const size_t visible = text.find_last_not_of(kReplySpaces) + 1;
  std::string released = visible > 0 ? std::exchange(spaces_, {}).append(text.substr(0, visible)) : "";
  spaces_ += text.substr(visible);
  return released;
}

void ReplyOutput::release(std::string_view content) {
  if (in_prefill_) return;
  const size_t known = std::min(prefilled_, content.size());
  prefilled_ -= known;
  content.remove_prefix(known);
  if (is_complete_.empty()) {
    if (answer_) answer_->append(content);
  } else {
    for (const char byte : content) {
      answer_->append({&byte, 1});
      is_complete_.push_back(answer_->fault().empty());
    }
  }
  emit(Kind::kContent, stops_.push(content));
}

void ReplyOutput::add_reasoning(std::string_view text) { emit(Kind::kReasoning, with_held_spaces(text)); }
void ReplyOutput::add_text(std::string_view text) { release(with_held_spaces(text)); }
void ReplyOutput::add_answer(std::string_view text) { release(text); }

void ReplyOutput::drop_spaces() {
  spaces_.clear();
  skip_markup();
}

void ReplyOutput::add_control(std::string_view token) {
  release(std::exchange(spaces_, {}));
  emit(Kind::kContent, stops_.push_control(token));
}

bool ReplyOutput::stops_at(std::string_view marker) {
  if (!in_prefill_) emit(Kind::kContent, stops_.push_marker(marker));
  return stops_.matched().has_value();
}

void ReplyOutput::flush() {
  release(std::exchange(spaces_, {}));
  emit(Kind::kContent, stops_.flush());
}

void ReplyOutput::begin_call(const std::string& name) {
  drop_spaces();
  flush();
  drops_call_ = call_count_ > 0 && !format_.parallel_tool_calls;
  if (!drops_call_) ++call_count_;
  emit(Kind::kCallStart, name);
  tool_ = name;
  const auto strict = rules_.match_arguments.find(name);
  arguments_ = strict == rules_.match_arguments.end() || drops_call_ ? nullptr : strict->second();
}

void ReplyOutput::add_arguments(std::string_view json) {
  if (arguments_) arguments_->append(json);
  emit(Kind::kCallArguments, json);
}

void ReplyOutput::end_call() {
  if (const std::string fault = arguments_ ? arguments_->fault() : ""; !fault.empty()) {
    fail<UsageError>("the model's call of the strict tool \"{}\" does not fit its schema: {}", tool_, fault);
  }
  emit(Kind::kCallEnd, "");
  skip_markup();
  // A call that the prefill leaves open is reported whole, but one that it completes is the client's own.
  if (!in_prefill_) return;
  events_.clear();
  call_count_ = 0;
}

}  // namespace lockstep
