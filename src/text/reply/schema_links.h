#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"

namespace lockstep {

// Follows the references in a schema that may be malformed: a tool's schema is checked only if a grammar needs it.
class SchemaLinks {
 public:
  explicit SchemaLinks(const Json& root);

  // What the schema's $ref leads to. Null if it has none, or if that leads nowhere.
  const Json* target(const Json& schema) const;

 private:
  void visit(const Json& value);
  const Json* resolve(std::string_view reference);
  const Json* child(const Json& parent, const std::string& step);

  const Json& root_;
  std::unordered_map<std::string, const Json*> named_;  // by identifier, or by # and the anchor
  std::unordered_map<const Json*, std::unordered_map<std::string_view, const Json*>> members_;
  std::unordered_map<const Json*, const Json*> targets_;
};

}  // namespace lockstep
