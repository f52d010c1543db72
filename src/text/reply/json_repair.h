#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/reply/call_markers.h"
#include "text/reply/reply_input.h"

namespace lockstep {

// Appends `text` as the inside of a JSON string.
void append_json_escaped(std::string& json, std::string_view text);
std::string quote_json(std::string_view text);
// Nothing unless `json` is a JSON string.
std::optional<std::string> unquote_json(std::string_view json);
bool is_valid_json(std::string_view text);
// One beyond a double's range is none, since clients could not parse it.
bool is_json_number(std::string_view text);

// Turns one value, as a model writes it, into compact and valid JSON while it arrives. It accepts other quotes and
// brackets, bare keys, Python's literals and keyword arguments, raw line breaks, unescaped or missing quotes, and
// missing or extra commas. Valid JSON keeps its meaning and the digits of its numbers.
class JsonRepair {
 public:
  enum class Enclosure : uint8_t { kNone, kEnvelope };

  // With kEnvelope, the value is the last member of an object whose brace follows it.
  explicit JsonRepair(Enclosure enclosure = Enclosure::kNone) : enclosure_(enclosure) {}

  // Begins an object whose opening bracket has been consumed already.
  void open_object(char bracket, std::string& json);
  // True once the value is complete. A tag outside a string completes it early, and so does the end of the input.
  bool read(ReplyInput& input, std::string& json);

 private:
  enum class Place : uint8_t { kFirstItem, kNextItem, kMemberValue, kDone };

  bool read_structure(ReplyInput& input, std::string& json);
  bool read_string(ReplyInput& input, std::string& json);
  bool read_word(ReplyInput& input, std::string& json);
  ReplyInput::Answer ends_unclosed(const ReplyInput& input);
  bool is_closed_later(const ReplyInput& input) const;
  void open_container(char closer, std::string& json);
  void begin_item(std::string& json) const;
  void end_item(std::string& json);
  void end_string(std::string& json);
  void end_word(std::string& json, bool is_string);
  void end_container(std::string& json);
  void close(std::string& json);
  bool expects_key() const { return closers_.ends_with('}') && place_ != Place::kMemberValue; }

  Enclosure enclosure_;
  bool has_keywords_ = false;  // The outermost object is written like f(key=value).
  std::string closers_;        // Of the open containers.
  std::string_view quote_;     // What closes the open string.
  bool is_closed_later_ = false;
  std::string word_;
  int word_depth_ = 0;  // Of the parentheses that are open in it.
  Place place_ = Place::kFirstItem;
};

// The same for a whole text.
std::string repair_json(std::string_view text);

}  // namespace lockstep
