#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

// Text that remembers which of its bytes came from users. The tokenizer finds no control tokens in those.
class MarkedText {
 public:
  struct Range {
    size_t begin;
    size_t end;
  };

  MarkedText() = default;
  explicit MarkedText(std::string text, bool from_user = false);

  const std::string& str() const { return text_; }
  size_t size() const { return text_.size(); }
  // In ascending order; no two touch.
  const std::vector<Range>& user_ranges() const { return user_ranges_; }
  bool touches_user_text(size_t begin, size_t end) const;
  // Where `marker` begins, if it is no user's text and only whitespace lies between it and `end`.
  std::optional<size_t> find_marker_before(size_t end, std::string_view marker) const;

  void reserve(size_t size) { text_.reserve(size); }
  void append(std::string_view text, bool from_user = false);
  void append(const MarkedText& other) { append(other, 0, other.size()); }
  void append(const MarkedText& other, size_t begin, size_t end);
  void truncate(size_t size);
  MarkedText slice(size_t begin, size_t end) const;
  // Converts each stretch of users' and of other text separately.
  MarkedText transform(const std::function<std::string(std::string_view)>& convert) const;

 private:
  std::vector<Range>::const_iterator first_range_after(size_t position) const;
  void mark(size_t begin, size_t end);

  std::string text_;
  std::vector<Range> user_ranges_;
};

}  // namespace lockstep
