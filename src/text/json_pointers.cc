#include "text/json_pointers.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace lockstep {

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned byte = 0;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(&text[i + 1], text.data() + i + 3, byte, 16).ptr == text.data() + i + 3;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

const Json* JsonPointers::follow(const Json* from, std::string_view pointer) {
  if (pointer.empty()) return from;
  for (const std::string_view step : split(pointer.substr(1), '/')) {
    if (from != nullptr) from = child(*from, replace_all(replace_all(step, "~1", "/"), "~0", "~"));
  }
  return from;
}

const Json* JsonPointers::child(const Json& parent, const std::string& step) {
  if (parent.is_array()) {
    const auto index = static_cast<size_t>(whole_number(step).value_or(-1));
    return index < parent.size() ? &parent[index] : nullptr;
  }
  if (!parent.is_object()) return nullptr;
  const auto [members, is_new] = members_.try_emplace(&parent);
  if (is_new) {
    for (const auto& [key, value] : parent.get_ref<const Json::object_t&>()) members->second.emplace(key, &value);
  }
  const auto found = members->second.find(step);
  return found == members->second.end() ? nullptr : found->second;
}

}  // namespace lockstep
