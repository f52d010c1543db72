#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/reply/lookahead.h"
#include "text/reply/parameter_types.h"

namespace lockstep {

inline bool is_name_byte(char byte) {
  return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z') || (byte >= '0' && byte <= '9') || byte == '_' ||
         byte == '-' || byte == '.';
}

// The tools that one reply may call.
class ToolCatalog {
 public:
  // `tools` is an object from each name to its schema, and must outlive the catalog.
  explicit ToolCatalog(const Json& tools);

  // Moves past the longest tool's name that is next as a whole word, whatever characters it has. Empty if none is.
  std::string_view take_name(Lookahead& look) const;
  // The tool that a model means by `name`, which may have a namespace before it. A tool that does not exist is still
  // called if the call is marked unmistakably: the client can then tell the model. Empty if it is no name.
  std::string resolve(std::string_view name, bool is_marked) const;
  const ParameterTypes& parameters(std::string_view name);

 private:
  struct Tool {
    const Json* schema;
    std::optional<ParameterTypes> parameters;
  };

  std::map<std::string_view, Tool> tools_;
};

}  // namespace lockstep
