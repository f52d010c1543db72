#pragma once

#include <cstdint>

#include "base/json.h"

namespace lockstep {

// What to do about a keyword that no grammar can enforce, such as uniqueItems.
enum class Unenforceable : uint8_t { kRefuse, kIgnore };

// Checks schemas against the limits, and rewrites them where XGrammar would depart from JSON Schema.
class SchemaPreparation {
 public:
  explicit SchemaPreparation(Unenforceable unenforceable) : unenforceable_(unenforceable) {}

  // Throws an Error. The limits apply to all schemas given to one object together.
  void prepare(Json& schema) { prepare(schema, 0); }

 private:
  void prepare(Json& schema, int depth);
  void count(size_t items, size_t text_bytes);
  void drop_unenforceable(Json& schema) const;
  void check_limits(Json& schema);

  Unenforceable unenforceable_;
  size_t items_ = 0;
  size_t text_bytes_ = 0;
};

}  // namespace lockstep
