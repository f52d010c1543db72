#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

// Writes one line of JSON front to back. It runs for every token, where building a tree would cost far more.
class JsonWriter {
 public:
  JsonWriter& object() { return open('{', '}'); }
  JsonWriter& array() { return open('[', ']'); }
  JsonWriter& object(std::string_view name) { return key(name).object(); }
  JsonWriter& array(std::string_view name) { return key(name).array(); }
  // Closes the innermost object or array.
  JsonWriter& end();
  // Closes all that are open.
  std::string finish();

  JsonWriter& key(std::string_view name);
  JsonWriter& null() { return raw("null"); }
  JsonWriter& raw(std::string_view json);
  // Bytes that are not UTF-8 become U+FFFD.
  JsonWriter& value(std::string_view text);
  // The shortest digits that read back to the same float.
  JsonWriter& value(float number);

  template <std::integral Integer>
  JsonWriter& value(Integer number) {
    if constexpr (std::same_as<Integer, bool>) {
      return raw(number ? "true" : "false");
    } else {
      return raw(std::to_string(number));
    }
  }

  template <class Value>
  JsonWriter& field(std::string_view name, const Value& content) {
    return key(name).value(content);
  }
  JsonWriter& null(std::string_view name) { return key(name).null(); }
  JsonWriter& text_or_null(std::string_view name, std::string_view text) {
    return text.empty() ? null(name) : field(name, text);
  }

  template <class Range>
  JsonWriter& list(std::string_view name, const Range& values) {
    array(name);
    for (const auto& item : values) value(item);
    return end();
  }

 private:
  JsonWriter& open(char opener, char closer);
  void separate();

  std::string out_;
  std::string closers_;
};

}  // namespace lockstep
