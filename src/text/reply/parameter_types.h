#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "base/json.h"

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
  bool only_choices = false;              // It allows no other string.
  bool describes_string = false;          // It has a keyword for strings, such as a pattern.

  bool is_unspecified() const { return !(string || number || boolean || null || object || array); }
};

// The types that each parameter of a tool may have under the tool's whole schema, which must outlive it. It is built in
// time linear in the schema, and takes any JSON. Immutable.
class ParameterTypes {
 public:
  // The branches of the schema's unions that a call's earlier arguments contradict.
  using RuledOut = std::vector<bool>;

  explicit ParameterTypes(const Json& schema);

  SchemaTypes of(std::string_view name, const RuledOut& ruled_out = {}) const;
  // Notes that the argument `name` has the value `json`.
  void rule_out(std::string_view name, std::string_view json, RuledOut& ruled_out) const;
  // Whether any part of the schema has this name among its properties.
  bool lists(std::string_view name) const;
  bool lists_any() const;

 private:
  class Index;
  std::shared_ptr<const Index> index_;
};

}  // namespace lockstep
