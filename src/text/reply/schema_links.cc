#include "text/reply/schema_links.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace lockstep {
namespace {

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

// Identifiers are told apart by their last segment, so a relative one needs no base.
std::string last_segment(std::string_view uri) {
  if (uri.ends_with('#')) uri.remove_suffix(1);
  return std::string(uri.substr(uri.rfind('/') + 1));
}

const std::string* reference_of(const Json& schema) {
  for (const char* keyword : {"$ref", "$dynamicRef", "$recursiveRef"}) {
    if (const Json& value = json_member(schema, keyword); value.is_string()) return value.get_ptr<const std::string*>();
  }
  return nullptr;
}

}  // namespace

SchemaLinks::SchemaLinks(const Json& root) : root_(root) {
  visit(root);
  for (auto& [schema, target] : targets_) target = resolve(*reference_of(*schema));
}

const Json* SchemaLinks::target(const Json& schema) const {
  const auto found = targets_.find(&schema);
  return found == targets_.end() ? nullptr : found->second;
}

void SchemaLinks::visit(const Json& value) {
  if (!value.is_structured()) return;
  if (reference_of(value) != nullptr) targets_.emplace(&value, nullptr);
  for (const auto& [keyword, prefix] : {std::pair("$id", ""), {"id", ""}, {"$anchor", "#"}, {"$dynamicAnchor", "#"}}) {
    const Json& name = json_member(value, keyword);
    if (name.is_string()) named_.emplace(prefix + last_segment(name.get_ref<const std::string&>()), &value);
  }
  for (const Json& inner : value) visit(inner);
}

const Json* SchemaLinks::resolve(std::string_view reference) {
  const auto by_name = [this](const std::string& name) {
    const auto found = named_.find(name);
    return found == named_.end() ? nullptr : found->second;
  };
  const size_t hash = std::min(reference.find('#'), reference.size());
  const std::string fragment = percent_decoded(reference.substr(std::min(hash + 1, reference.size())));
  if (!fragment.empty() && fragment[0] != '/') return by_name("#" + fragment);
  const Json* place = hash == 0 ? &root_ : by_name(last_segment(reference.substr(0, hash)));
  if (fragment.empty()) return place;
  for (const std::string_view step : split(std::string_view(fragment).substr(1), '/')) {
    if (place != nullptr) place = child(*place, replace_all(replace_all(step, "~1", "/"), "~0", "~"));
  }
  return place;
}

const Json* SchemaLinks::child(const Json& parent, const std::string& step) {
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
