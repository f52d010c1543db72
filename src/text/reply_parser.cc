#include "text/reply_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/reply/call_reader.h"
#include "text/tokenizer.h"

namespace lockstep {

class ReplyParser::Impl {
 public:
  Impl(ReplyFormat format, StopStrings stop_strings)
      : format_(std::move(format)),
        markers_(call_markers(format_.tools ? format_.tool_syntax : ToolSyntax::kNone)),
        stops_(std::move(stop_strings)),
        in_reasoning_(format_.starts_in_reasoning && !format_.reasoning_close.empty()),
        reasoning_ends_(markers_.openers.begin(), markers_.openers.end()) {
    reasoning_ends_.emplace_back(format_.reasoning_close);
  }

  bool is_marker_token(std::string_view text) const {
    return format_.reasoning_open.starts_with(text) || format_.reasoning_close == text ||
           is_call_marker(text, format_.tool_syntax);
  }

  std::vector<ReplyEvent> push(std::string_view bytes) {
    if (stops_.matched()) return {};
    if (!bytes.empty() && std::exchange(at_start_, false) && format_.drops_leading_space && bytes[0] == ' ') {
      bytes.remove_prefix(1);
    }
    input_.append(utf8_.push(bytes));
    advance();
    return std::exchange(events_, {});
  }

  std::vector<ReplyEvent> push_control(std::string_view token) {
    if (in_reasoning_ || step_ == &Impl::read_call || !stops_.sees_control(token)) return {};
    // What was held back as the possible start of a marker is text, and comes before the token.
    input_.append(utf8_.finish());
    input_.end();
    advance();
    input_.reopen();
    emit(Kind::kContent, stops_.push(std::exchange(spaces_, {})));
    emit(Kind::kContent, stops_.push_control(token));
    return std::exchange(events_, {});
  }

  std::vector<ReplyEvent> finish(bool cut_off) {
    if (stops_.matched() || input_.ended()) return {};
    // The end of input completes an open call, which a length limit must not do.
    if (cut_off && step_ == &Impl::read_call && !reader_->name().empty()) return {};
    input_.append(utf8_.finish());
    input_.end();
    advance();
    if (!draft_.empty()) settle_draft(cut_off);
    if (!in_reasoning_) emit(Kind::kContent, stops_.push(spaces_));
    emit(Kind::kContent, stops_.flush());
    return std::exchange(events_, {});
  }

  const std::optional<std::string>& matched_stop() const { return stops_.matched(); }
  bool in_reasoning() const { return in_reasoning_; }
  int call_count() const { return call_count_; }

 private:
  using Answer = ReplyInput::Answer;
  using Kind = ReplyEvent::Kind;
  // Each reads what it can, and returns false when it needs more input.
  using Step = bool (Impl::*)();

  bool has_tools() const { return !markers_.closers.empty(); }

  void advance() {
    while (!stops_.matched() && (this->*step_)()) {
    }
  }

  bool go(Step step) {
    step_ = step;
    return true;
  }

  void emit(Kind kind, std::string_view text) {
    if (text.empty() && kind != Kind::kCallEnd) return;
    const bool is_call = kind != Kind::kReasoning && kind != Kind::kContent;
    if (is_call && drops_call_) return;
    if (!events_.empty() && events_.back().kind == kind) {
      events_.back().text += text;
    } else {
      events_.push_back({kind, std::string(text), is_call ? call_count_ - 1 : 0});
    }
  }

  // Whether a stop string ends the reply at this marker. Closers such as "}" are no tags, and count as part of a call.
  bool stops_at(std::string_view marker) {
    if (marker.size() > 1 && !marker.starts_with('`')) emit(Kind::kContent, stops_.push_marker(marker));
    return stops_.matched().has_value();
  }

  // Whitespace is held back, since it is dropped around reasoning and before a call.
  void add_text(std::string_view text) {
    const size_t visible = in_reasoning_ || has_tools() ? text.find_last_not_of(kReplySpaces) + 1 : text.size();
    if (visible > 0) {
      const std::string released = std::exchange(spaces_, {}).append(text.substr(0, visible));
      emit(in_reasoning_ ? Kind::kReasoning : Kind::kContent, in_reasoning_ ? released : stops_.push(released));
    }
    spaces_ += text.substr(visible);
  }

  bool read_start() {
    if (format_.reasoning_open.empty() || format_.reasoning_close.empty()) return go(&Impl::read_content_start);
    if (in_reasoning_ && format_.continues_reasoning) return go(&Impl::read_reasoning);
    const size_t offset = input_.after_spaces(0);
    const Answer opens = input_.has(format_.reasoning_open, offset);
    if (opens == Answer::kNotYet || (opens == Answer::kYes && stops_at(format_.reasoning_open))) return false;
    if (opens == Answer::kYes) input_.take(offset + format_.reasoning_open.size());
    in_reasoning_ |= opens == Answer::kYes;
    return go(in_reasoning_ ? &Impl::read_reasoning_start : &Impl::read_content_start);
  }

  bool read_reasoning_start() { return input_.skip_spaces() && go(&Impl::read_reasoning); }

  bool read_reasoning() {
    add_text(input_.take_until(reasoning_ends_));
    if (input_.skip(format_.reasoning_close) == Answer::kYes) {
      end_reasoning();
      return !stops_at(format_.reasoning_close) && go(&Impl::read_after_reasoning);
    }
    return !next_opener().empty() && go(&Impl::read_draft);
  }

  void end_reasoning() {
    in_reasoning_ = false;
    spaces_.clear();
  }

  // Models both try out calls in their reasoning and forget to end it before a real one. Only what follows tells the
  // two apart, so from an opening marker on, reasoning is held back as a draft.
  bool read_draft() {
    draft_ += input_.take_until(std::array{std::string_view(format_.reasoning_close)});
    if (input_.skip(format_.reasoning_close) != Answer::kYes) return false;
    if (!stops_at(format_.reasoning_close)) return go(&Impl::read_after_draft);
    add_text(std::exchange(draft_, {}));
    return false;
  }

  bool read_after_draft() {
    const size_t next = input_.after_spaces(0);
    if (next == ReplyInput::kUnknown) return false;
    const auto ends_draft = [this](std::string_view closer) { return trim(draft_).ends_with(closer); };
    if (next == input_.rest().size() && std::any_of(markers_.closers.begin(), markers_.closers.end(), ends_draft)) {
      return false;
    }
    add_text(std::exchange(draft_, {}));
    end_reasoning();
    return go(&Impl::read_after_reasoning);
  }

  void settle_draft(bool cut_off) {
    if (cut_off) return add_text(draft_);
    input_ = ReplyInput(std::exchange(draft_, {}));
    go(&Impl::read_text);
    advance();
  }

  bool read_after_reasoning() {
    input_.take(input_.rest().find_first_not_of("\r\n"));
    return !input_.rest().empty() && go(&Impl::read_content_start);
  }

  bool read_content_start() {
    const Answer opens = markers_.bare_json ? input_.has("{", input_.after_spaces(0)) : Answer::kNo;
    return opens != Answer::kNotYet && (opens == Answer::kYes ? begin_call() : go(&Impl::read_text));
  }

  bool read_text() {
    add_text(input_.take_until(markers_.openers));
    const std::string_view opener = next_opener();
    return !opener.empty() && !stops_at(opener) && begin_call();
  }

  // Empty unless the input is at one.
  std::string_view next_opener() const {
    const auto found = std::find_if(markers_.openers.begin(), markers_.openers.end(),
                                    [this](std::string_view opener) { return input_.has(opener) == Answer::kYes; });
    return found == markers_.openers.end() ? std::string_view() : *found;
  }

  bool begin_call() {
    reader_ = make_call_reader(format_);
    return go(&Impl::read_call);
  }

  void announce_call() {
    candidate_.clear();
    end_reasoning();
    emit(Kind::kContent, stops_.flush());
    drops_call_ = call_count_ > 0 && !format_.parallel_tool_calls;
    if (!drops_call_) ++call_count_;
    emit(Kind::kCallStart, reader_->name());
  }

  bool read_call() {
    const std::string_view before = input_.rest();
    const bool was_named = !reader_->name().empty();
    std::string json;
    const CallReader::Status status = reader_->read(input_, json);
    if (reader_->name().empty()) {
      candidate_ += before.substr(0, before.size() - input_.rest().size());
      if (status == CallReader::Status::kNeedsMore && !input_.ended()) return false;
      add_text(std::exchange(candidate_, {}));
      return go(&Impl::read_text);
    }
    if (!was_named) announce_call();
    const bool is_open = status == CallReader::Status::kNeedsMore;
    if (is_open && input_.ended()) reader_->close(json);
    emit(Kind::kCallArguments, json);
    if (is_open && !input_.ended()) return false;
    emit(Kind::kCallEnd, "");
    return go(&Impl::read_after_call);
  }

  bool read_after_call() {
    if (!input_.skip_spaces() || input_.rest().empty()) return false;
    for (const std::string_view closer : markers_.closers) {
      if (const Answer skipped = input_.skip(closer); skipped != Answer::kNo) {
        return skipped == Answer::kYes && !stops_at(closer);
      }
    }
    return go(&Impl::read_content_start);
  }

  const ReplyFormat format_;
  const CallMarkers markers_;
  StopFilter stops_;
  Utf8Stream utf8_;
  ReplyInput input_;
  Step step_ = &Impl::read_start;
  bool at_start_ = true;
  bool in_reasoning_;
  std::vector<std::string_view> reasoning_ends_;
  std::string spaces_;
  std::string draft_;
  std::unique_ptr<CallReader> reader_;
  std::string candidate_;  // What the reader has consumed while the text may still prove to be no call.
  int call_count_ = 0;
  bool drops_call_ = false;
  std::vector<ReplyEvent> events_;
};

ReplyParser::ReplyParser(ReplyFormat format, StopStrings stop_strings)
    : impl_(std::make_unique<Impl>(std::move(format), std::move(stop_strings))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyEvent> ReplyParser::push(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view text = tokenizer.token_bytes(token);
  return tokenizer.is_special(token) && !impl_->is_marker_token(text) ? impl_->push_control(text) : impl_->push(text);
}

std::vector<ReplyEvent> ReplyParser::push(std::string_view bytes) { return impl_->push(bytes); }
std::vector<ReplyEvent> ReplyParser::finish(bool cut_off) { return impl_->finish(cut_off); }
const std::optional<std::string>& ReplyParser::matched_stop() const { return impl_->matched_stop(); }
bool ReplyParser::in_reasoning() const { return impl_->in_reasoning(); }
int ReplyParser::call_count() const { return impl_->call_count(); }

}  // namespace lockstep
