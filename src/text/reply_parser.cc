#include "text/reply_parser.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/reply/channel_reader.h"
#include "text/reply/content_reader.h"
#include "text/reply/reply_output.h"
#include "text/tokenizer.h"

namespace lockstep {

// Reads the reasoning, and tells an answer from calls. What is neither is left to a ContentReader. Where the reply has
// channels, a ChannelReader takes all but the answer.
class ReplyParser::Impl {
 public:
  Impl(ReplyFormat format, const StopStrings& stop_strings, std::shared_ptr<const ReplyRules> rules)
      : format_(std::move(format)),
        rules_(rules ? std::move(rules) : std::make_shared<const ReplyRules>()),
        markers_(call_markers(format_.tools ? format_.tool_syntax : ToolSyntax::kNone)),
        output_(format_, *rules_, stop_strings),
        in_reasoning_(format_.starts_in_reasoning && !format_.reasoning_close.empty()) {
    if (format_.has_channels) {
      channels_.emplace(format_, *rules_, input_, output_);
      step_ = &Impl::read_channels;
    } else if (format_.tools && format_.tool_syntax != ToolSyntax::kNone) {
      content_.emplace(format_, *rules_, input_, output_);
    }
    reasoning_ends_.emplace_back(format_.reasoning_close);
    if (is_free()) reasoning_ends_.insert(reasoning_ends_.end(), markers_.openers.begin(), markers_.openers.end());
    if (!format_.prefill.empty()) {
      input_.append(format_.prefill);
      advance();
    }
    output_.end_prefill(input_.rest().size() + (content_ ? content_->held_bytes() : 0));
  }

  bool is_text(std::string_view control) const {
    return is_reply_marker(control, format_) || (format_.shows_control_tokens && !in_call());
  }

  std::vector<ReplyEvent> push(std::string_view bytes) {
    if (matched_stop()) return {};
    if (!bytes.empty() && std::exchange(at_start_, false) && format_.drops_leading_space && bytes[0] == ' ') {
      bytes.remove_prefix(1);
    }
    const std::string text = utf8_.push(bytes);
    split_bytes_ += std::ssize(bytes) - std::ssize(text);
    input_.append(text);
    advance();
    return output_.take_events();
  }

  std::vector<ReplyEvent> push_control(std::string_view token) {
    if (in_reasoning_ || in_call() || !output_.stops().sees_control(token)) return {};
    // What was held back as the possible start of a marker is text, and comes before the token.
    input_.append(utf8_.finish());
    input_.end();
    advance();
    input_.reopen();
    if (content_) content_->settle(true);
    output_.add_control(token);
    return output_.take_events();
  }

  std::vector<ReplyEvent> finish(bool cut_off) {
    if (matched_stop() || input_.ended()) return {};
    // A reply that is cut off while it may be either is more likely a call.
    if (cut_off && step_ == &Impl::read_call_or_answer) {
      go(&Impl::read_content);
      advance();
    }
    // The end of input completes an open call, which a length limit must not do.
    if (cut_off && is_in_markup()) {
      output_.drop_spaces();
      output_.flush();
      return output_.take_events();
    }
    input_.append(utf8_.finish());
    input_.end();
    advance();
    if (!draft_.empty()) settle_draft(cut_off);
    if (content_) content_->settle(cut_off);
    if (in_reasoning_) output_.drop_spaces();
    output_.flush();
    if (!cut_off && !matched_stop()) check_answer();
    return output_.take_events();
  }

  bool may_end() const {
    if (step_ == &Impl::read_content) return content_->may_end();
    if (step_ == &Impl::read_channels) return channels_->may_end();
    return is_free() || (step_ == &Impl::read_answer && rules_->form == Form::kText && split_bytes_ == 0 &&
                         output_.answer_fault().empty());
  }

  const std::optional<std::string>& matched_stop() const { return output_.stops().matched(); }
  void pause_stops(bool paused) { output_.pause_stops(paused); }
  bool in_reasoning() const { return in_reasoning_; }
  int call_count() const { return output_.call_count(); }

 private:
  using Answer = ReplyInput::Answer;
  using Form = ReplyRules::Form;
  // Each reads what it can, and returns false when it needs more input.
  using Step = bool (Impl::*)();

  bool is_free() const { return rules_->form == Form::kFree; }
  bool stops_at(std::string_view marker) { return is_free() && output_.stops_at(marker); }

  bool in_call() const { return channels_ ? is_in_markup() : content_ && content_->in_call(); }

  bool is_in_markup() const {
    if (step_ == &Impl::read_channels) return channels_->is_in_markup();
    return step_ == &Impl::read_content && content_->is_in_markup();
  }

  void advance() {
    while (!matched_stop() && (this->*step_)()) {
    }
  }

  bool go(Step step) {
    step_ = step;
    return true;
  }

  // Masks may allow more than a schema does, and a text that starts like reasoning is read as reasoning.
  void check_answer() const {
    if (is_free() || step_ == &Impl::read_content || call_count() > 0) return;
    const std::string fault = in_reasoning_ ? "it ends inside its reasoning" : output_.answer_fault();
    if (!fault.empty()) fail<UsageError>("the model's reply does not fit its constraint: {}", fault);
  }

  bool read_channels() {
    const bool is_answer = channels_->read();
    in_reasoning_ = channels_->in_reasoning();
    return is_answer && go(&Impl::read_answer);
  }

  bool read_start() {
    if (format_.reasoning_open.empty() || format_.reasoning_close.empty()) return go(&Impl::read_content_start);
    if (in_reasoning_ && format_.continues_reasoning) return go(&Impl::read_reasoning);
    // Any other whitespace may be the start of a text that a grammar asks for.
    const size_t offset = rules_->form == Form::kText && !in_reasoning_ ? (input_.rest().starts_with('\n') ? 1 : 0)
                                                                        : input_.after_spaces(0);
    const Answer opens = input_.has(format_.reasoning_open, offset);
    if (opens == Answer::kNotYet || (opens == Answer::kYes && stops_at(format_.reasoning_open))) return false;
    if (opens == Answer::kYes) input_.take(offset + format_.reasoning_open.size());
    in_reasoning_ |= opens == Answer::kYes;
    return go(in_reasoning_ ? &Impl::read_reasoning_start : &Impl::read_content_start);
  }

  bool read_reasoning_start() { return input_.skip_spaces() && go(&Impl::read_reasoning); }

  bool read_reasoning() {
    output_.add_reasoning(input_.take_until(reasoning_ends_));
    if (input_.skip(format_.reasoning_close) == Answer::kYes) {
      end_reasoning();
      return !stops_at(format_.reasoning_close) && go(&Impl::read_after_reasoning);
    }
    return is_free() && input_.has_any(markers_.openers) == Answer::kYes && go(&Impl::read_draft);
  }

  void end_reasoning() {
    in_reasoning_ = false;
    output_.drop_spaces();
  }

  // Models both try out calls in their reasoning and forget to end it before a real one. Only what follows tells the
  // two apart, so from an opening marker on, reasoning is held back as a draft.
  bool read_draft() {
    draft_ += input_.take_until(std::array{std::string_view(format_.reasoning_close)});
    if (input_.skip(format_.reasoning_close) != Answer::kYes) return false;
    if (!stops_at(format_.reasoning_close)) return go(&Impl::read_after_draft);
    output_.add_reasoning(std::exchange(draft_, {}));
    return false;
  }

  bool read_after_draft() {
    const size_t next = input_.after_spaces(0);
    if (next == ReplyInput::kUnknown) return false;
    const auto ends_draft = [this](std::string_view closer) { return trim(draft_).ends_with(closer); };
    if (next == input_.rest().size() && (ends_draft("}") || std::ranges::any_of(markers_.closers, ends_draft))) {
      return false;
    }
    output_.add_reasoning(std::exchange(draft_, {}));
    end_reasoning();
    return go(&Impl::read_after_reasoning);
  }

  void settle_draft(bool cut_off) {
    if (cut_off) return output_.add_reasoning(draft_);
    input_ = ReplyInput(std::exchange(draft_, {}));
    content_->read_draft();
    in_reasoning_ = call_count() == 0;
  }

  bool read_after_reasoning() {
    if (rules_->form == Form::kText) {
      return input_.skip(format_.after_reasoning) != Answer::kNotYet && go(&Impl::read_content_start);
    }
    input_.take(input_.rest().find_first_not_of("\r\n"));
    return !input_.rest().empty() && go(&Impl::read_content_start);
  }

  bool read_content_start() {
    if (!content_) return go(&Impl::read_answer);
    if (!rules_->has_answer()) return go(&Impl::read_content);
    const Answer opens = content_->opens_call();
    if (opens != Answer::kYes) return opens == Answer::kNo && go(&Impl::read_answer);
    return go(rules_->match_answer && !is_plainly_no_answer() ? &Impl::read_call_or_answer : &Impl::read_content);
  }

  bool is_plainly_no_answer() const { return rules_->form != Form::kText && !markers_.openers.empty(); }

  static bool fits(const TextMatcherMaker& make_matcher, std::string_view text) {
    const std::unique_ptr<TextMatcher> matcher = make_matcher();
    matcher->append(text);
    return matcher->fault().empty();
  }

  // What begins like a call is held back, since it may yet prove to be the answer.
  bool read_call_or_answer() {
    if (!input_.ended()) return false;
    const std::string_view text = input_.rest();
    // Every call of Llama's is a JSON object, so that format alone must not rule calls out.
    const bool is_call =
        rules_->form == Form::kAnyJsonObject ? is_proper_call(text) : !fits(rules_->match_answer, text);
    return go(is_call ? &Impl::read_content : &Impl::read_answer);
  }

  bool is_proper_call(std::string_view text) const {
    const std::string name = string_member(text, "name").value_or("");
    if (!format_.tools->contains(name)) return false;
    const Json call = parse_json(text, "a call");
    const Json& arguments = json_member(call, "parameters");
    if (call.size() != 2 || !arguments.is_object()) return false;
    const auto strict = rules_->match_arguments.find(name);
    return strict == rules_->match_arguments.end() || fits(strict->second, dump_json(arguments));
  }

  bool read_answer() {
    output_.add_answer(input_.take(input_.rest().size()));
    return false;
  }

  bool read_content() {
    content_->read();
    return false;
  }

  const ReplyFormat format_;
  const std::shared_ptr<const ReplyRules> rules_;
  const CallMarkers markers_;
  Utf8Stream utf8_;
  ReplyInput input_;
  ReplyOutput output_;
  std::optional<ContentReader> content_;  // If there are tools.
  std::optional<ChannelReader> channels_;
  Step step_ = &Impl::read_start;
  bool at_start_ = true;
  ptrdiff_t split_bytes_ = 0;  // Of a character that is not whole yet, in a reply that is valid UTF-8.
  bool in_reasoning_;
  std::vector<std::string_view> reasoning_ends_;
  std::string draft_;
};

ReplyParser::ReplyParser(ReplyFormat format, const StopStrings& stop_strings, std::shared_ptr<const ReplyRules> rules)
    : impl_(std::make_unique<Impl>(std::move(format), stop_strings, std::move(rules))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyEvent> ReplyParser::push(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view text = tokenizer.token_bytes(token);
  return tokenizer.is_special(token) && !impl_->is_text(text) ? impl_->push_control(text) : impl_->push(text);
}

std::vector<ReplyEvent> ReplyParser::push(std::string_view bytes) { return impl_->push(bytes); }
std::vector<ReplyEvent> ReplyParser::finish(bool cut_off) { return impl_->finish(cut_off); }
bool ReplyParser::may_end() const { return impl_->may_end(); }
void ReplyParser::pause_stops(bool paused) { impl_->pause_stops(paused); }
const std::optional<std::string>& ReplyParser::matched_stop() const { return impl_->matched_stop(); }
bool ReplyParser::in_reasoning() const { return impl_->in_reasoning(); }
int ReplyParser::call_count() const { return impl_->call_count(); }

}  // namespace lockstep
