#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/json_repair.h"
#include "text/reply/parameter_types.h"

namespace lockstep {

enum class Spelling : uint8_t {
  kExact,    // A value is a listed string, else JSON of a type that its schema allows, else a string as it stands.
  kLenient,  // Padding, quotes, fences and Python's literals are understood too.
};

// Turns an argument that is written as bare text into JSON of the type that its schema asks for, while it arrives.
class TypedValue {
 public:
  TypedValue(SchemaTypes types, Spelling spelling);

  void append(std::string_view text, std::string& json);
  void close(std::string& json);

 private:
  bool may_be_other_than_text() const;
  bool is_choice(std::string_view text) const;
  std::optional<std::string> exact_value() const;
  std::optional<std::string> repaired_value() const;

  SchemaTypes types_;
  Spelling spelling_;
  size_t longest_word_ = 0;  // of the literals and the listed strings

  std::string held_;  // Until its form is known.
  char first_ = 0;    // These three describe the held bytes that are not whitespace.
  size_t visible_ = 0;
  bool is_numeric_ = true;

  bool is_string_ = false;
  std::optional<JsonRepair> container_;
  ReplyInput container_text_;
};

// Writes the JSON object for a call's bare values. `types` must outlive it.
class TypedArguments {
 public:
  TypedArguments(const ParameterTypes& types, Spelling spelling) : types_(types), spelling_(spelling) {}

  void begin_value(std::string key, std::string& json);
  void append(std::string_view text, std::string& json);
  void end_value(std::string& json);
  // Ends an open value too.
  void close(std::string& json);

 private:
  const ParameterTypes& types_;
  Spelling spelling_;
  ParameterTypes::RuledOut ruled_out_;
  bool is_empty_ = true;
  std::string key_;
  std::optional<TypedValue> value_;
  std::string written_;  // The start of the value's JSON.
};

}  // namespace lockstep
