#include "text/reply/channel_reader.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/reply/harmony.h"
#include "text/reply/json_repair.h"
#include "text/reply/lookahead.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;
using namespace harmony;

struct Header {
  std::string_view channel;
  std::string_view recipient;  // without its namespace
};

std::string_view take_recipient(Lookahead& look, const ToolCatalog* tools) {
  look.skip(kNamespace);
  const std::string_view known = tools != nullptr ? tools->take_name(look) : "";
  return known.empty() ? look.take_while(is_name_byte) : known;
}

// Its parts come in any order, and models repeat or leave out some. What is none of them begins the message.
Header take_header(Lookahead& look, const ToolCatalog* tools) {
  Header header;
  for (size_t end = 0;; end = look.position()) {
    look.skip_spaces();
    if (look.skip(kMessage)) return header;
    if (look.skip(kChannel)) {
      header.channel = look.take_while(is_name_byte);
    } else if (look.skip_any({kStart, kConstrain, kEnd})) {
      if (!look.at("to=")) look.take_while(is_name_byte);
    } else if (look.skip("to=assistant")) {
      look.take_while(is_name_byte);
    } else if (look.skip("to=")) {
      header.recipient = take_recipient(look, tools);
    } else {
      // A content type, such as "json".
      const size_t word = look.position();
      const bool has_word = end > 0 && !look.take_while(is_name_byte).empty();
      look.skip_spaces();
      if (has_word && look.at_any({kMessage, kChannel, kConstrain, "to="})) continue;
      look.move_to(end > 0 ? word : 0);
      return header;
    }
  }
}

}  // namespace

ChannelReader::ChannelReader(const ReplyFormat& format, const ReplyRules& rules, ReplyInput& input, ReplyOutput& output)
    : format_(format), rules_(rules), input_(input), output_(output) {
  if (format.tools) tools_.emplace(*format.tools);
  if (format.starts_in_reasoning) begin_text(Body::kReasoning);
  if (!format.prefill.empty()) begin_text(Body::kContent);
  if (format.continues_reasoning) at_text_start_ = false;
}

bool ChannelReader::read() {
  while (!at_answer_ && !output_.stops().matched() && (this->*step_)()) {
  }
  return at_answer_;
}

bool ChannelReader::is_in_markup() const {
  if (step_ == &ChannelReader::read_header) return !input_.rest().empty();
  return step_ != &ChannelReader::read_text || body_ == Body::kRawArguments || body_ == Body::kAfterArguments;
}

bool ChannelReader::may_end() const {
  if (step_ == &ChannelReader::read_text) return is_free() || body_ == Body::kAfterArguments;
  return is_free() && (step_ == &ChannelReader::read_header || !is_exact_);
}

bool ChannelReader::go(Step step) {
  step_ = step;
  return true;
}

bool ChannelReader::begin_text(Body body) {
  body_ = body;
  at_text_start_ = true;
  at_answer_ = body == Body::kContent && rules_.has_answer();
  return go(&ChannelReader::read_text);
}

bool ChannelReader::read_header() {
  if (input_.rest().empty()) return false;
  Lookahead look(input_);
  const Header header = take_header(look, tools_ ? &*tools_ : nullptr);
  const Answer is_whole = look.answer(true);
  if (is_whole == Answer::kNotYet) return false;
  if (is_whole == Answer::kNo) return begin_text(Body::kContent);
  input_.take(look.position());
  if (header.recipient.empty()) return begin_text(header.channel == "analysis" ? Body::kReasoning : Body::kContent);
  tool_ = tools_ ? tools_->resolve(header.recipient, true) : "";
  // Without tools nobody could take the call, as when the model turns to the browser that it was trained with.
  if (tool_.empty()) return begin_text(Body::kReasoning);
  is_exact_ = !is_free() || std::ranges::binary_search(format_.strict_tools, tool_);
  body_ = Body::kAfterArguments;
  output_.begin_call(tool_);
  return go(&ChannelReader::read_call_start);
}

// Messages of one kind are joined as paragraphs.
void ChannelReader::add_text(std::string_view text) {
  if (body_ == Body::kRawArguments) {
    std::string json;
    append_json_escaped(json, text);
    return output_.add_arguments(json);
  }
  if (at_text_start_ && body_ == Body::kReasoning) {
    text.remove_prefix(std::min(text.find_first_not_of(kReplySpaces), text.size()));
  }
  if (text.empty() || body_ == Body::kAfterArguments) return;
  const auto add = body_ == Body::kReasoning ? &ReplyOutput::add_reasoning : &ReplyOutput::add_text;
  const bool follows_its_kind = std::exchange(last_text_, body_) == body_;
  if (std::exchange(at_text_start_, false) && follows_its_kind) (output_.*add)("\n\n");
  (output_.*add)(text);
}

bool ChannelReader::read_text() {
  add_text(input_.take_until(std::array{kEnd}));
  Lookahead look(input_);
  const bool is_marker = look.skip(kEnd);
  const bool ends = is_marker && (look.at(kTokenStart) || look.at_end());
  if (look.answer(true) == Answer::kNotYet) return false;
  if (is_marker && !ends) {
    add_text(input_.take(kEnd.size()));
    return true;
  }
  if (body_ == Body::kRawArguments) {
    output_.add_arguments("\"}");
    output_.end_call();
    body_ = Body::kAfterArguments;
  }
  if (!ends) return false;
  input_.take(kEnd.size());
  output_.drop_spaces();
  go(&ChannelReader::read_header);
  return !(is_free() && output_.stops_at(kEnd));
}

// Arguments that are no object, such as a program, become the one argument "input".
bool ChannelReader::read_call_start() {
  if (!input_.skip_spaces() || input_.has(kEnd) == Answer::kNotYet) return false;
  const bool is_object = input_.skip("{") == Answer::kYes;
  if (!is_object && !input_.rest().empty() && input_.has(kEnd) == Answer::kNo) {
    output_.add_arguments(R"({"input":")");
    return begin_text(Body::kRawArguments);
  }
  arguments_ = make_object_reader({.body = is_object ? CallHeader::Body::kMembers : CallHeader::Body::kNone});
  if (!is_exact_ && tools_) arguments_ = make_retyping_reader(std::move(arguments_), tools_->parameters(tool_));
  return go(&ChannelReader::read_arguments);
}

bool ChannelReader::read_arguments() {
  std::string json;
  const bool is_complete = arguments_->read(input_, json);
  output_.add_arguments(json);
  if (!is_complete) return false;
  output_.end_call();
  return begin_text(Body::kAfterArguments);
}

}  // namespace lockstep
