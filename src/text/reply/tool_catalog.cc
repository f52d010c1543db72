#include "text/reply/tool_catalog.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lockstep {

ToolCatalog::ToolCatalog(const Json& tools) {
  for (const auto& [name, schema] : tools.get_ref<const Json::object_t&>()) tools_.emplace(name, Tool{&schema});
}

std::string_view ToolCatalog::take_name(Lookahead& look) const {
  const size_t begin = look.position();
  std::string_view longest;
  while (!look.at_end()) {
    look.move_to(look.position() + 1);
    const std::string_view prefix = look.since(begin);
    const auto next = tools_.lower_bound(prefix);
    if (next == tools_.end() || !next->first.starts_with(prefix)) break;
    if (next->first == prefix && !is_name_byte(look.peek())) longest = next->first;
  }
  look.move_to(begin + longest.size());
  return longest;
}

std::string ToolCatalog::resolve(std::string_view name, bool is_marked) const {
  if (tools_.contains(name)) return std::string(name);
  const bool is_word = std::all_of(name.begin(), name.end(), [](char c) { return is_name_byte(c) || c == ':'; });
  if (name.empty() || !is_word || name[0] == '.') return {};
  for (size_t end = name.find_first_of(".:"); end != std::string_view::npos; end = name.find_first_of(".:", end + 1)) {
    if (tools_.contains(name.substr(end + 1))) return std::string(name.substr(end + 1));
  }
  return std::string(is_marked ? name : "");
}

const ParameterTypes& ToolCatalog::parameters(std::string_view name) {
  static const Json kNoSchema;
  static const ParameterTypes kUnknown(kNoSchema);
  const auto found = tools_.find(name);
  if (found == tools_.end()) return kUnknown;
  Tool& tool = found->second;
  return tool.parameters ? *tool.parameters : tool.parameters.emplace(*tool.schema);
}

}  // namespace lockstep
