#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

// Walks JSON text without building a tree, which for a large vocabulary would take most of the start-up time.
class JsonCursor {
 public:
  explicit JsonCursor(std::string_view text) : text_(text) {}

  // The next character that is not whitespace.
  char peek();
  // Valid until the next call.
  std::string_view read_string();
  int64_t read_integer();
  // Moves past any value and returns its text, unchecked.
  std::string_view skip_value();

  // `visit(key)` must consume the member's value; `key` lasts until it reads a string.
  template <class Visit>
  void for_each_member(const Visit& visit) {
    for (bool more = open('{', '}'); more; more = advance('}')) {
      const std::string_view key = read_string();
      expect(':');
      visit(key);
    }
  }

  // `visit()` must consume the element.
  template <class Visit>
  void for_each_element(const Visit& visit) {
    for (bool more = open('[', ']'); more; more = advance(']')) visit();
  }

 private:
  void expect(char c);
  bool open(char opener, char closer);
  bool advance(char closer);
  [[noreturn]] void malformed() const;

  std::string_view text_;
  size_t position_ = 0;
  std::string unescaped_;
};

}  // namespace lockstep
