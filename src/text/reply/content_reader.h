#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/call_reader.h"
#include "text/reply/reply_input.h"
#include "text/reply/reply_output.h"
#include "text/reply/tool_catalog.h"
#include "text/reply_format.h"
#include "text/reply_rules.h"

namespace lockstep {

// Finds the tool calls in what follows a reply's reasoning. All that it is given must outlive it.
//
// A call with a tag that means nothing else counts anywhere. One without, such as JSON in a code fence, may be an
// example: after prose it counts only if nothing but calls follow, and is held back until that is known.
class ContentReader {
 public:
  ContentReader(const ReplyFormat& format, const ReplyRules& rules, ReplyInput& input, ReplyOutput& output);

  // Reads as far as the input allows.
  void read();
  // The same for reasoning that the reply has left open. It is reasoning up to the first call.
  void read_draft();
  // Decides on the calls that are held back, once the input has ended.
  void settle(bool cut_off);

  // Whether the input is at a call as a grammar has the model write it.
  ReplyInput::Answer opens_call();
  bool in_call() const { return step_ == &ContentReader::read_call && !is_held_; }
  // Whether the unread input is part of a call, and no content.
  bool is_in_markup() const;
  // Whether an end here would leave no call undone that a grammar asks for.
  bool may_end() const;
  size_t held_bytes() const { return held_text_.size(); }

 private:
  // Each reads what it can, and returns false when it needs more input.
  using Step = bool (ContentReader::*)();

  struct HeldCall {
    std::string name;
    std::string arguments;
  };

  bool go(Step step);
  bool is_free() const { return rules_.form == ReplyRules::Form::kFree; }
  ToolCatalog& tools();
  void add_text(std::string_view text);
  std::string_view take_markup(size_t size);

  bool read_text();
  bool read_line_start();
  bool read_candidate();
  bool begin_call();
  bool read_call();
  bool read_after_call();
  void release_calls();
  void release_as_text();

  const ReplyFormat& format_;
  const ReplyRules& rules_;
  const CallMarkers markers_;
  ReplyInput& input_;
  ReplyOutput& output_;
  std::optional<ToolCatalog> tools_;
  Step step_ = &ContentReader::read_line_start;
  bool in_draft_ = false;
  bool follows_prose_ = false;
  bool in_code_block_ = false;
  int searches_left_;

  CallHeader header_;
  std::unique_ptr<CallReader> reader_;
  bool is_exact_ = false;
  bool is_fence_open_ = false;
  bool has_called_ = false;

  bool is_held_ = false;
  std::vector<HeldCall> held_calls_;
  std::string held_text_;  // The held calls as they were written.
};

}  // namespace lockstep
