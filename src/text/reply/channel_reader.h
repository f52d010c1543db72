#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/reply/call_reader.h"
#include "text/reply/reply_input.h"
#include "text/reply/reply_output.h"
#include "text/reply/tool_catalog.h"
#include "text/reply_format.h"
#include "text/reply_rules.h"

namespace lockstep {

// Reads a reply in Harmony, whose headers say what each message is. All that it is given must outlive it.
class ChannelReader {
 public:
  ChannelReader(const ReplyFormat& format, const ReplyRules& rules, ReplyInput& input, ReplyOutput& output);

  // Reads as far as the input allows. True once the input is at an answer that the rules hold, which is left unread.
  bool read();

  bool in_reasoning() const { return body_ == Body::kReasoning && step_ != &ChannelReader::read_header; }
  // Whether the unread input is a header or part of a call, and no content.
  bool is_in_markup() const;
  // Whether an end here would leave no call undone that a grammar asks for.
  bool may_end() const;

 private:
  // Each reads what it can, and returns false when it needs more input.
  using Step = bool (ChannelReader::*)();
  enum class Body : uint8_t { kReasoning, kContent, kRawArguments, kAfterArguments };

  bool is_free() const { return rules_.form == ReplyRules::Form::kFree; }
  bool go(Step step);
  bool begin_text(Body body);
  void add_text(std::string_view text);

  bool read_header();
  bool read_text();
  bool read_call_start();
  bool read_arguments();

  const ReplyFormat& format_;
  const ReplyRules& rules_;
  ReplyInput& input_;
  ReplyOutput& output_;
  std::optional<ToolCatalog> tools_;
  Step step_ = &ChannelReader::read_header;
  Body body_ = Body::kContent;
  bool at_answer_ = false;
  bool at_text_start_ = false;
  std::optional<Body> last_text_;  // The kind of the last message that had any.

  std::string tool_;
  bool is_exact_ = false;
  std::unique_ptr<CallReader> arguments_;
};

}  // namespace lockstep
