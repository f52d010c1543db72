#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"
#include "text/grammar/budget.h"
#include "text/json_pointers.h"

namespace lockstep::grammar {

// Finds what a `$ref` names within one document: by JSON pointer, by `$id` or by anchor.
class References {
 public:
  // `root` must outlive this.
  References(const Json& root, Budget& budget);

  // `holder` is the subschema in which the reference stands. Throws UsageError if it names nothing in the document.
  const Json& resolve(const Json& holder, std::string_view reference);
  // Whether a dynamic reference can only mean what a plain one would.
  bool has_one_dynamic_scope() const { return dynamic_anchors_ <= 1; }

 private:
  // An `$id` counts only in a subschema, though a pointer may lead anywhere.
  enum class Place : uint8_t { kSchema, kSchemasByName, kElsewhere };

  void index(const Json& value, Place place, const std::string* base);

  const Json& root_;
  Budget& budget_;
  std::string_view draft_;
  int dynamic_anchors_ = 0;
  std::map<std::string, const Json*> named_;                   // by URI, with the anchor if there is one
  std::unordered_map<const Json*, const std::string*> bases_;  // the URI against which each object's references count
  JsonPointers pointers_;
};

}  // namespace lockstep::grammar
