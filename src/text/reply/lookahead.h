#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string_view>

#include "text/reply/reply_input.h"

namespace lockstep {

// Reads a short way into a ReplyInput without consuming it. Its methods answer as if the input had ended, and it
// remembers whether more input could have changed an answer.
class Lookahead {
 public:
  // Bounded, since each new byte starts the look again.
  static constexpr size_t kMaxBytes = 1024;

  explicit Lookahead(const ReplyInput& input, size_t offset = 0)
      : text_(input.rest().substr(offset, kMaxBytes)), has_ended_(input.ended()) {}

  // `found` is what the look has led to.
  ReplyInput::Answer answer(bool found) const {
    if (ran_out_ && text_.size() == kMaxBytes) return ReplyInput::Answer::kNo;
    if (ran_out_ && !has_ended_) return ReplyInput::Answer::kNotYet;
    return found ? ReplyInput::Answer::kYes : ReplyInput::Answer::kNo;
  }

  size_t position() const { return position_; }
  void move_to(size_t position) { position_ = position; }
  // From `begin` to the position.
  std::string_view since(size_t begin) const { return text_.substr(begin, position_ - begin); }

  bool at_end() {
    ran_out_ |= position_ == text_.size();
    return position_ == text_.size();
  }

  // Zero at the end.
  char peek() { return at_end() ? '\0' : text_[position_]; }
  bool at_one_of(std::string_view bytes) { return !at_end() && bytes.find(text_[position_]) != std::string_view::npos; }

  bool at(std::string_view marker) {
    if (marker.empty()) return true;
    if (position_ < text_.size() && text_[position_] != marker[0]) return false;
    const std::string_view next = text_.substr(position_, marker.size());
    if (!marker.starts_with(next)) return false;
    ran_out_ |= next.size() < marker.size();
    return next.size() == marker.size();
  }

  bool at_any(std::span<const std::string_view> markers) {
    return std::any_of(markers.begin(), markers.end(), [this](std::string_view marker) { return at(marker); });
  }
  bool at_any(std::initializer_list<std::string_view> markers) { return at_any({markers.begin(), markers.size()}); }

  bool skip(std::string_view marker) {
    if (!at(marker)) return false;
    position_ += marker.size();
    return true;
  }

  bool skip_any(std::span<const std::string_view> markers) {
    return std::any_of(markers.begin(), markers.end(), [this](std::string_view marker) { return skip(marker); });
  }
  bool skip_any(std::initializer_list<std::string_view> markers) { return skip_any({markers.begin(), markers.size()}); }

  bool skip_one_of(std::string_view bytes) {
    if (!at_one_of(bytes)) return false;
    ++position_;
    return true;
  }

  void skip_spaces() {
    for (size_t count = 0; count < ReplyInput::kMaxSpaces && skip_one_of(kReplySpaces); ++count) {
    }
  }

  template <class Condition>
  std::string_view take_while(Condition condition) {
    const size_t begin = position_;
    while (!at_end() && condition(text_[position_])) ++position_;
    return since(begin);
  }

  std::string_view take_until(std::string_view bytes) {
    return take_while([bytes](char byte) { return bytes.find(byte) == std::string_view::npos; });
  }

 private:
  std::string_view text_;
  bool has_ended_;
  size_t position_ = 0;
  bool ran_out_ = false;
};

}  // namespace lockstep
