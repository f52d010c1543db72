#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/reply_format.h"
#include "text/reply_parser.h"
#include "text/reply_rules.h"
#include "text/stop_strings.h"

namespace lockstep {

// Turns what the reply parser has recognised into events. It applies the stop strings, leaves out the prefill and
// checks strict calls. `format` and `rules` must outlive it.
class ReplyOutput {
 public:
  ReplyOutput(const ReplyFormat& format, const ReplyRules& rules, const StopStrings& stop_strings);

  // What has been added so far was the prefill's, and so are the next `unread` bytes if they prove to be content.
  void end_prefill(size_t unread);
  // Markup has been dropped, so no more of the prefill is to come.
  void skip_markup() { prefilled_ = 0; }

  // Whitespace at the end is held back, since it is dropped around reasoning and before a call.
  void add_reasoning(std::string_view text);
  void add_text(std::string_view text);
  void drop_spaces();
  // Content of which every byte counts.
  void add_answer(std::string_view text);
  void add_control(std::string_view token);
  // Whether a stop string ends the reply at this marker.
  bool stops_at(std::string_view marker);
  void pause_stops(bool paused) { stops_.pause(paused); }
  // Releases the content that is held back.
  void flush();

  void begin_call(const std::string& name);
  void add_arguments(std::string_view json);
  // Throws a UsageError if the arguments of a strict tool break its schema.
  void end_call();

  std::vector<ReplyEvent> take_events() { return std::exchange(events_, {}); }
  const StopFilter& stops() const { return stops_; }
  int call_count() const { return call_count_; }
  // Why the answer so far does not meet the rules. Empty if it does.
  std::string answer_fault() const { return answer_ ? answer_->fault() : ""; }

 private:
  void emit(ReplyEvent::Kind kind, std::string_view text);
  std::string with_held_spaces(std::string_view text);
  void release(std::string_view content);

  const ReplyFormat& format_;
  const ReplyRules& rules_;
  StopFilter stops_;
  std::vector<ReplyEvent> events_;
  std::string spaces_;
  bool in_prefill_ = true;
  size_t prefilled_ = 0;  // Bytes of content yet to come that the client has already.

  std::unique_ptr<TextMatcher> answer_;
  std::vector<bool>
      is_complete_;  // Whether the answer may end after each number of bytes, if a stop string may end it.

  int call_count_ = 0;
  bool drops_call_ = false;
  std::string tool_;
  std::unique_ptr<TextMatcher> arguments_;
};

}  // namespace lockstep
