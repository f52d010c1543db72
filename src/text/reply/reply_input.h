#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// The part of a reply that has arrived and is not yet consumed. A reader that acts only on definite answers from it
// cannot depend on how the reply was divided.
class ReplyInput {
 public:
  enum class Answer : uint8_t { kNo, kYes, kNotYet };
  static constexpr size_t kUnknown = std::string_view::npos;
  // Looking ahead passes over this much whitespace at most, so that looking again after each byte stays cheap.
  static constexpr size_t kMaxSpaces = 64;

  ReplyInput() = default;
  // An input that has ended.
  explicit ReplyInput(std::string whole) : text_(std::move(whole)), ended_(true) {}

  void append(std::string_view text);
  void end() { ended_ = true; }
  void reopen() { ended_ = false; }
  bool ended() const { return ended_; }
  std::string_view rest() const { return std::string_view(text_).substr(position_); }
  // Valid until the next append.
  std::string_view take(size_t size);

  Answer has(std::string_view marker, size_t offset = 0) const;
  Answer has_any(std::span<const std::string_view> markers, size_t offset = 0) const;
  // Consumes the marker if it is next.
  Answer skip(std::string_view marker);
  // Consumes whitespace. False if more of it may follow.
  bool skip_spaces();
  // The offset past the whitespace at `offset`, or kUnknown.
  size_t after_spaces(size_t offset) const;
  // Consumes the text up to where one of the markers begins or may begin.
  std::string_view take_until(std::span<const std::string_view> markers);

 private:
  std::string text_;
  size_t position_ = 0;
  bool ended_ = false;
};

inline constexpr std::string_view kReplySpaces = " \n\r\t";

}  // namespace lockstep
