#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"

namespace lockstep {

// A URI's fragment as the pointer or the anchor that it spells.
std::string percent_decoded(std::string_view text);

// Follows JSON pointers in a document, which must outlive it. It indexes the objects that they pass through, since a
// Json's own search is linear.
class JsonPointers {
 public:
  // `pointer` is empty or starts with a slash. Null if it leads nowhere, or if `from` is null.
  const Json* follow(const Json* from, std::string_view pointer);

 private:
  const Json* child(const Json& parent, const std::string& step);

  std::unordered_map<const Json*, std::unordered_map<std::string_view, const Json*>> members_;
};

}  // namespace lockstep
