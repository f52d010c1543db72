#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/reply/reply_input.h"

namespace lockstep {

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// Appends `text` as the inside of a JSON string.
void append_json_escaped(std::string& json, std::string_view text);
std::string quote_json(std::string_view text);
bool is_json_number(std::string_view text);

// Turns one value, as a model writes it, into compact and valid JSON while it arrives. It accepts single quotes,
// Gemma's quotes, bare keys, Python's literals, raw line breaks, unescaped quotes, and missing or extra commas.
class JsonRepair {
 public:
  // True once the value is complete. A tag outside a string completes it early.
  bool read(ReplyInput& input, std::string& json);
  // Completes a value that the input left open.
  void close(std::string& json);

 private:
  enum class Place : uint8_t { kFirstItem, kNextItem, kMemberValue, kDone };

  bool read_structure(ReplyInput& input, std::string& json);
  bool read_string(ReplyInput& input, std::string& json);
  bool read_word(ReplyInput& input, std::string& json);
  void begin_item(std::string& json) const;
  void end_item(std::string& json);
  void end_word(std::string& json);
  void end_container(std::string& json);
  bool expects_key() const { return closers_.ends_with('}') && place_ != Place::kMemberValue; }

  std::string closers_;     // Of the open containers.
  std::string_view quote_;  // Of the open string.
  std::string word_;
  Place place_ = Place::kFirstItem;
};

}  // namespace lockstep
