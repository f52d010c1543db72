#include "text/reply/typed_value.h"

#include <algorithm>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace lockstep {
namespace {

// No literal or number that a tool takes is longer.
constexpr size_t kMaxScalarBytes = 64;
constexpr size_t kMaxChoiceBytes = 256;

void allow(std::string_view type, SchemaTypes& types) {
  types.string |= type == "string";
  types.number |= type == "number" || type == "integer";
  types.fraction |= type == "number";
  types.boolean |= type == "boolean";
  types.null |= type == "null";
  types.object |= type == "object";
  types.array |= type == "array";
}

void allow_value(const Json& value, SchemaTypes& types) {
  allow(value.type_name(), types);
  if (value.is_string()) types.choices.emplace_back(value.get_ref<const std::string&>());
}

// `visits_left` bounds the walk through references that form cycles.
void collect_types(const Json& schema, const Json& root, int& visits_left, SchemaTypes& types) {
  if (visits_left-- <= 0) return;
  // Iterating over a string visits the string.
  for (const Json& type : json_member(schema, "type")) {
    if (type.is_string()) allow(type.get_ref<const std::string&>(), types);
  }
  for (const Json& value : json_member(schema, "enum")) allow_value(value, types);
  if (schema.contains("const")) allow_value(json_member(schema, "const"), types);
  if (json_member(schema, "nullable") == true) types.null = true;
  for (const char* combination : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& branch : json_member(schema, combination)) collect_types(branch, root, visits_left, types);
  }
  const Json& reference = json_member(schema, "$ref");
  if (!reference.is_string()) return;
  const Json* target = &root;
  for (const std::string_view step : split(reference.get_ref<const std::string&>(), '/')) {
    if (step != "#") target = &json_member(*target, step);
  }
  collect_types(*target, root, visits_left, types);
}

bool is_valid_json(std::string_view text) {
  try {
    parse_json(text, "an argument", 100);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

SchemaTypes ParameterTypes::of(std::string_view name) const {
  SchemaTypes types;
  int visits_left = 100;
  collect_types(json_member(json_member(schema_, "properties"), name), schema_, visits_left, types);
  return types;
}

TypedValue::TypedValue(SchemaTypes types)
    : types_(types.is_unspecified() ? SchemaTypes{true, true, true, true, true, true, true} : std::move(types)) {}

void TypedValue::choose_form(std::string& json) {
  const std::string_view start = trim(std::string_view(held_).substr(0, kMaxScalarBytes));
  const bool opens_container = start.starts_with('{') || start.starts_with('[');
  const bool only_string = !(types_.number || types_.boolean || types_.null || types_.object || types_.array);
  if (opens_container && !types_.string) {
    container_.emplace();
  } else if (opens_container && (start[0] == '{' ? types_.object : types_.array)) {
    is_held_to_end_ = true;
  } else if (types_.choices.empty() ? only_string || held_.size() > kMaxScalarBytes : held_.size() > kMaxChoiceBytes) {
    is_string_ = true;
    json += '"';
  }
}

void TypedValue::append(std::string_view text, std::string& json) {
  std::string released;
  if (!is_string_ && !container_) {
    held_ += text;
    if (!is_held_to_end_) choose_form(json);
    if (!is_string_ && !container_) return;
    text = released = std::move(held_);
  }
  if (is_string_) return append_json_escaped(json, text);
  container_text_.append(text);
  container_->read(container_text_, json);
}

bool TypedValue::is_choice(std::string_view text) const {
  return std::find(types_.choices.begin(), types_.choices.end(), text) != types_.choices.end();
}

std::string TypedValue::convert_whole() const {
  std::string_view text = trim(held_);
  // Models pad values with whitespace, and so may the grammar of a forced call.
  if (is_choice(held_) || is_choice(text)) return quote_json(is_choice(held_) ? held_ : text);
  if (is_held_to_end_) return is_valid_json(text) ? std::string(text) : quote_json(held_);
  if (!types_.string && text.size() >= 2 && text.starts_with('"') && text.ends_with('"')) {
    text = text.substr(1, text.size() - 2);
  }
  std::string lower = to_lower(text);
  if ((types_.null || !types_.string) && (text == "null" || text == "None" || (text.empty() && !types_.string))) {
    return "null";
  }
  if ((types_.boolean || !types_.string) && (lower == "true" || lower == "false")) return lower;
  if ((types_.number || !types_.string) && is_json_number(text)) return lower;
  return quote_json(held_);
}

void TypedValue::close(std::string& json) {
  if (is_string_) {
    json += '"';
  } else if (container_) {
    container_text_.end();
    if (!container_->read(container_text_, json)) container_->close(json);
  } else {
    json += convert_whole();
  }
}

}  // namespace lockstep
