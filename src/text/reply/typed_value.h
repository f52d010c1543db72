#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/json_repair.h"

namespace lockstep {

// The JSON types that a schema allows. All are false if it does not say.
struct SchemaTypes {
  bool string = false;
  bool number = false;
  bool fraction = false;  // Numbers that are not integers, too.
  bool boolean = false;
  bool null = false;
  bool object = false;
  bool array = false;
  std::vector<std::string_view> choices;  // The strings that it lists, which point into the schema.

  bool is_unspecified() const { return !(string || number || boolean || null || object || array); }
};

// The types that each parameter of a tool may have under the tool's whole schema, which must outlive it.
class ParameterTypes {
 public:
  explicit ParameterTypes(const Json& schema) : schema_(schema) {}
  SchemaTypes of(std::string_view name) const;

 private:
  const Json& schema_;
};

// Turns an argument that is written as bare text into JSON of the type that its schema asks for, while it arrives.
class TypedValue {
 public:
  explicit TypedValue(SchemaTypes types);

  void append(std::string_view text, std::string& json);
  void close(std::string& json);

 private:
  void choose_form(std::string& json);
  std::string convert_whole() const;
  bool is_choice(std::string_view text) const;

  SchemaTypes types_;
  std::string held_;  // Until its form is known.
  bool is_string_ = false;
  bool is_held_to_end_ = false;
  std::optional<JsonRepair> container_;
  ReplyInput container_text_;
};

}  // namespace lockstep
