#include "text/reply/schema_links.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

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
  return pointers_.follow(place, fragment);
}

}  // namespace lockstep
