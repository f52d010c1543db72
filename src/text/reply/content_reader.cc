#include "text/reply/content_reader.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/utf8.h"
#include "text/reply/lookahead.h"

namespace lockstep {
namespace {

using Answer = ReplyInput::Answer;
using Body = CallHeader::Body;

constexpr int kMaxFailedSearches = 64;
constexpr std::array<std::string_view, 4> kCandidateStarts = {"<", "\n", kCodeFence, kMistralCalls};

// Empty unless the input is at one.
std::string_view next_marker(const ReplyInput& input, std::span<const std::string_view> markers) {
  const auto found =
      std::ranges::find_if(markers, [&](std::string_view marker) { return input.has(marker) == Answer::kYes; });
  return found == markers.end() ? std::string_view() : *found;
}

}  // namespace

ContentReader::ContentReader(const ReplyFormat& format, const ReplyRules& rules, ReplyInput& input, ReplyOutput& output)
    : format_(format),
      rules_(rules),
      markers_(call_markers(format.tool_syntax)),
      input_(input),
      output_(output),
      searches_left_(kMaxFailedSearches) {}

void ContentReader::read() {
  while (!output_.stops().matched() && (this->*step_)()) {
  }
}

void ContentReader::read_draft() {
  in_draft_ = follows_prose_ = true;
  go(&ContentReader::read_text);
  read();
}

void ContentReader::settle(bool cut_off) {
  if (is_held_) cut_off ? release_as_text() : release_calls();
}

Answer ContentReader::opens_call() {
  const size_t offset = input_.after_spaces(0);
  if (!markers_.openers.empty()) return input_.has_any(markers_.openers, offset);
  const Answer opens = input_.has("{", offset);
  return opens == Answer::kYes ? read_call_header(input_, offset, format_.tool_syntax, tools(), header_) : opens;
}

bool ContentReader::is_in_markup() const {
  if (is_held_) return false;
  if (!is_free() || in_call()) return true;
  if (step_ == &ContentReader::read_after_call) return input_.rest().starts_with('<');
  return step_ == &ContentReader::read_candidate && !next_marker(input_, markers_.openers).empty();
}

bool ContentReader::may_end() const {
  if (!is_free()) return step_ == &ContentReader::read_after_call && input_.rest().empty() && output_.call_count() > 0;
  return step_ == &ContentReader::read_call ? !is_exact_ : step_ != &ContentReader::read_candidate || !is_in_markup();
}

bool ContentReader::go(Step step) {
  step_ = step;
  return true;
}

ToolCatalog& ContentReader::tools() { return tools_ ? *tools_ : tools_.emplace(*format_.tools); }

void ContentReader::add_text(std::string_view text) {
  follows_prose_ |= text.find_first_not_of(kReplySpaces) != std::string_view::npos;
  in_draft_ && !has_called_ ? output_.add_reasoning(text) : output_.add_text(text);
}

std::string_view ContentReader::take_markup(size_t size) {
  const std::string_view markup = input_.take(size);
  if (is_held_) {
    held_text_ += markup;
  } else if (!markup.empty()) {
    output_.skip_markup();
  }
  return markup;
}

bool ContentReader::read_text() {
  const bool is_mistral = std::ranges::count(markers_.openers, kMistralCalls) > 0;
  const auto starts = std::span(kCandidateStarts).first(kCandidateStarts.size() - (is_mistral ? 0 : 1));
  add_text(input_.take_until(starts));
  // A bracket that turns out to start no marker is text, however the reply was cut into pieces.
  if (input_.rest().empty() || input_.has_any(starts) == Answer::kNotYet) return false;
  return go(input_.rest()[0] == '\n' ? &ContentReader::read_line_start : &ContentReader::read_candidate);
}

bool ContentReader::read_line_start() {
  add_text(input_.take(input_.rest().find_first_not_of(kReplySpaces)));
  return !input_.rest().empty() && go(&ContentReader::read_candidate);
}

bool ContentReader::read_candidate() {
  const Answer is_opener = input_.has_any(markers_.openers);
  const Answer is_stray = has_called_ && !is_held_ ? input_.has_any(markers_.closers) : Answer::kNo;
  const Answer is_fence = input_.has(kCodeFence);
  if (is_opener == Answer::kNotYet || is_stray == Answer::kNotYet || is_fence == Answer::kNotYet) return false;
  if (is_stray == Answer::kYes) {
    const std::string_view closer = take_markup(next_marker(input_, markers_.closers).size());
    return !output_.stops_at(closer) && go(&ContentReader::read_text);
  }
  if (is_opener == Answer::kYes && is_held_) release_as_text();
  if (is_opener == Answer::kYes && (is_free() || has_called_) &&
      output_.stops_at(next_marker(input_, markers_.openers))) {
    return false;
  }
  if (is_opener == Answer::kYes || !in_code_block_) {
    const Answer is_call = read_call_header(input_, 0, format_.tool_syntax, tools(), header_);
    if (is_call != Answer::kNo) return is_call == Answer::kYes && begin_call();
  }
  if (is_held_) release_as_text();
  if (is_fence == Answer::kYes) in_code_block_ = !in_code_block_;
  // A whole character, since events hold valid UTF-8.
  size_t size = is_fence == Answer::kYes ? kCodeFence.size() : 1;
  while (size < input_.rest().size() && is_continuation_byte(input_.rest()[size])) ++size;
  add_text(input_.take(size));
  return go(&ContentReader::read_text);
}

bool ContentReader::begin_call() {
  if (is_held_ && header_.is_marked) release_as_text();
  is_held_ = header_.name.empty() || (follows_prose_ && !header_.is_marked);
  is_fence_open_ |= header_.is_fenced;
  const bool is_strict = std::ranges::binary_search(format_.strict_tools, header_.name);
  is_exact_ = !is_free() || (is_strict && header_.has_opener);
  if (header_.body == Body::kQwenTags || header_.body == Body::kGlmTags) {
    const ArgumentTags& tags = header_.body == Body::kQwenTags ? kQwenTags : kGlmTags;
    const ParameterTypes& types = tools().parameters(header_.name);
    reader_ = is_exact_ ? make_exact_tags_reader(tags, types) : make_lenient_tags_reader(tags, types, searches_left_);
  } else {
    reader_ = make_object_reader(header_);
    if (!is_exact_ && !header_.name.empty())
      reader_ = make_retyping_reader(std::move(reader_), tools().parameters(header_.name));
  }
  take_markup(header_.size);
  if (is_held_) {
    held_calls_.push_back({.name = header_.name});
  } else {
    output_.begin_call(header_.name);
    has_called_ = true;
    follows_prose_ = false;
  }
  return go(&ContentReader::read_call);
}

bool ContentReader::read_call() {
  const std::string_view before = input_.rest();
  std::string json;
  const bool is_complete = reader_->read(input_, json);
  if (!is_held_) {
    output_.add_arguments(json);
    if (is_complete) output_.end_call();
    return is_complete && go(&ContentReader::read_after_call);
  }
  held_text_ += before.substr(0, before.size() - input_.rest().size());
  HeldCall& call = held_calls_.back();
  call.arguments += json;
  if (!is_complete) return false;
  if (call.name.empty()) call.name = tools().resolve(reader_->late_name(), header_.is_marked);
  if (call.name.empty()) {
    release_as_text();
    return go(&ContentReader::read_text);
  }
  if (header_.is_marked || !follows_prose_) release_calls();
  return go(&ContentReader::read_after_call);
}

bool ContentReader::read_after_call() {
  take_markup(input_.rest().find_first_not_of(kReplySpaces));
  if (input_.rest().empty()) return false;
  Lookahead look(input_);
  const bool is_tag = look.skip_any(wrapper_closers()) ||
                      look.skip_any({kQwenTags.value_close, kGlmTags.value_close, "</arguments>", "</parameters>"});
  const bool is_fence = !is_tag && is_fence_open_ && look.skip(kCodeFence);
  bool is_markup = is_tag || is_fence || look.skip_one_of("}]);,") || look.skip_any({"'/>", "' />", "\"/>", "\" />"});
  // An opening tag that nothing follows stands for the closing one.
  if (!is_markup && look.skip_any(markers_.openers)) {
    look.skip_spaces();
    is_markup = look.at_end();
  }
  const Answer answer = look.answer(is_markup);
  if (answer != Answer::kYes) return answer == Answer::kNo && go(&ContentReader::read_candidate);
  if (is_fence) is_fence_open_ = false;
  const std::string_view markup = take_markup(look.position());
  return !(is_tag && !is_held_ && output_.stops_at(markup));
}

void ContentReader::release_calls() {
  for (const HeldCall& call : std::exchange(held_calls_, {})) {
    output_.begin_call(call.name);
    output_.add_arguments(call.arguments);
    output_.end_call();
  }
  held_text_.clear();
  is_held_ = follows_prose_ = false;
  has_called_ = true;
}

void ContentReader::release_as_text() {
  held_calls_.clear();
  is_held_ = false;
  in_code_block_ |= std::exchange(is_fence_open_, false);
  add_text(std::exchange(held_text_, {}));
}

}  // namespace lockstep
