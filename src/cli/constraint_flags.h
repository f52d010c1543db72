#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "text/grammar.h"

namespace lockstep {

// The flags that hold a reply to a schema, a pattern, a list of choices or a grammar.
class ConstraintFlags {
 public:
  void declare(Flags& flags);
  // Reads the files that they name. Nothing if none is given.
  std::optional<GrammarSpec> read() const;

 private:
  std::string schema_;
  bool strict_ = false;
  bool json_object_ = false;
  std::string regex_;
  std::vector<std::string> choices_;
  std::string grammar_;
};

}  // namespace lockstep
