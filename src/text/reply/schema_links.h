#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"
#include "text/json_pointers.h"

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

  const Json& root_;
  std::unordered_map<std::string, const Json*> named_;  // by identifier, or by # and the anchor
  JsonPointers pointers_;
  std::unordered_map<const Json*, const Json*> targets_;
};

}  // namespace lockstep
