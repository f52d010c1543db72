#include "text/grammar/schema/references.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/strings.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kNone = std::string_view::npos;
constexpr std::string_view kWithSchemas =
    "items prefixItems additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties "
    "propertyNames allOf anyOf oneOf not if then else";
constexpr std::string_view kWithSchemasByName =
    "properties patternProperties $defs definitions dependencies dependentSchemas";

// RFC 3986's resolution, for a reference without a fragment.
std::string absolute(const std::string& base, std::string_view reference) {
  if (reference.empty()) return base;
  if (reference.find(':') < reference.find('/')) return std::string(reference);
  const size_t host = base.find("//");
  const std::string origin = host == kNone ? "" : base.substr(0, base.find('/', host + 2));
  std::string path = reference[0] == '/' ? "" : base.substr(origin.size());
  path.erase(path.rfind('/') + 1);
  path += reference;
  std::vector<std::string> steps;
  for (const std::string_view step : split(path, '/')) {
    if (step == ".." && !steps.empty()) {
      steps.pop_back();
    } else if (step != "." && !step.empty()) {
      steps.emplace_back(step);
    }
  }
  return origin + "/" + join(steps, "/") + (path.ends_with('/') && !steps.empty() ? "/" : "");
}

std::pair<std::string_view, std::string_view> split_fragment(std::string_view reference) {
  const size_t mark = reference.find('#');
  return {reference.substr(0, mark), mark == kNone ? "" : reference.substr(mark + 1)};
}

std::string_view text_member(const Json& object, std::string_view key) {
  const Json& value = json_member(object, key);
  return value.is_string() ? value.get_ref<const std::string&>() : std::string_view();
}

}  // namespace

References::References(const Json& root, Budget& budget)
    : root_(root), budget_(budget), draft_(text_member(root, "$schema")) {
  index(root, Place::kSchema, &named_.emplace("", &root).first->first);
}

void References::index(const Json& value, Place place, const std::string* base) {
  budget_.spend(value.is_object() ? 12 + 2 * value.size() : 1);
  if (value.is_array()) {
    for (const Json& item : value) index(item, place, base);
  }
  if (!value.is_object()) return;
  // Up to draft 7, a reference hides the id beside it.
  if (place == Place::kSchema && !(value.contains("$ref") && draft_.find("draft-0") != kNone)) {
    const auto name = [&](std::string uri) {
      budget_.spend(16 + uri.size());
      return &named_.emplace(std::move(uri), &value).first->first;
    };
    const bool has_plain_id = (draft_.empty() || draft_.find("draft-04") != kNone) && !value.contains("$id");
    const auto [uri, anchor] = split_fragment(text_member(value, has_plain_id ? "id" : "$id"));
    if (!uri.empty()) base = name(absolute(*base, uri));
    for (const std::string_view each : {anchor, text_member(value, "$anchor"), text_member(value, "$dynamicAnchor")}) {
      if (!each.empty()) name(*base + "#" + std::string(each));
    }
    if (value.contains("$dynamicAnchor") || json_member(value, "$recursiveAnchor") == true) ++dynamic_anchors_;
  }
  bases_.emplace(&value, base);
  for (const auto& [key, child] : value.get_ref<const Json::object_t&>()) {
    Place inner = place == Place::kSchemasByName ? Place::kSchema : Place::kElsewhere;
    if (place == Place::kSchema && child.is_structured()) {
      inner = is_listed(key, kWithSchemas)         ? Place::kSchema
              : is_listed(key, kWithSchemasByName) ? Place::kSchemasByName
                                                   : inner;
    }
    index(child, inner, base);
  }
}

const Json& References::resolve(const Json& holder, std::string_view reference) {
  const auto [relative, escaped] = split_fragment(reference);
  const std::string uri = absolute(*bases_.at(&holder), relative);
  const std::string fragment = percent_decoded(escaped);
  budget_.spend(16 + uri.size() + fragment.size());
  const bool is_pointer = fragment.empty() || fragment[0] == '/';
  const auto resource = named_.find(is_pointer ? uri : uri + "#" + fragment);
  const Json* target =
      resource == named_.end() ? nullptr : pointers_.follow(resource->second, is_pointer ? fragment : "");
  // Generators put an id on each subschema, and still mean the document's root by "#".
  if (target == nullptr && relative.empty() && is_pointer) target = pointers_.follow(&root_, fragment);
  if (target == nullptr) fail<UsageError>("the '$ref' to '{:.200}' names nothing in this schema", reference);
  return *target;
}

}  // namespace lockstep::grammar
