#include "text/reply/reply_input.h"

#include <algorithm>

namespace lockstep {

void ReplyInput::append(std::string_view text) {
  if (position_ > text_.size() / 2) {
    text_.erase(0, position_);
    position_ = 0;
  }
  text_ += text;
}

std::string_view ReplyInput::take(size_t size) {
  const std::string_view taken = rest().substr(0, size);
  position_ += taken.size();
  return taken;
}

ReplyInput::Answer ReplyInput::has(std::string_view marker, size_t offset) const {
  if (offset == kUnknown) return Answer::kNotYet;
  const std::string_view next = rest().substr(offset, marker.size());
  if (!marker.starts_with(next)) return Answer::kNo;
  if (next.size() == marker.size()) return Answer::kYes;
  return ended_ ? Answer::kNo : Answer::kNotYet;
}

ReplyInput::Answer ReplyInput::has_any(std::span<const std::string_view> markers, size_t offset) const {
  Answer any = Answer::kNo;
  for (const std::string_view marker : markers) {
    const Answer answer = has(marker, offset);
    if (answer == Answer::kYes) return answer;
    if (answer == Answer::kNotYet) any = answer;
  }
  return any;
}

ReplyInput::Answer ReplyInput::skip(std::string_view marker) {
  const Answer answer = has(marker);
  if (answer == Answer::kYes) take(marker.size());
  return answer;
}

bool ReplyInput::skip_spaces() {
  take(rest().find_first_not_of(kReplySpaces));
  return ended_ || !rest().empty();
}

size_t ReplyInput::after_spaces(size_t offset) const {
  if (offset == kUnknown) return kUnknown;
  const std::string_view window = rest().substr(offset, kMaxSpaces);
  const size_t count = std::min(window.find_first_not_of(kReplySpaces), window.size());
  return offset + count == rest().size() && !ended_ ? kUnknown : offset + count;
}

std::string_view ReplyInput::take_until(std::span<const std::string_view> markers) {
  const std::string_view text = rest();
  for (size_t offset = 0; offset < text.size(); ++offset) {
    for (const std::string_view marker : markers) {
      if (text[offset] == marker[0] && has(marker, offset) != Answer::kNo) return take(offset);
    }
  }
  return take(text.size());
}

}  // namespace lockstep
