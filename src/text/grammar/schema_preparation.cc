#include "text/grammar/schema_preparation.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/field.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr int kMaxSchemaDepth = 32;
constexpr size_t kMaxSchemaItems = 10'000;
constexpr size_t kMaxSchemaText = 128 << 10;
constexpr size_t kMaxProperties = 256;  // The work grows with the square of the optional ones.
constexpr size_t kMaxPatternSize = 4096;
constexpr size_t kMaxCount = 1'000'000;

constexpr std::array kWithSeveralSchemas = {"properties", "patternProperties", "$defs", "definitions", "anyOf", "oneOf",
                                            "allOf",      "prefixItems"};
constexpr std::array kWithOneSchema = {"items", "additionalProperties", "propertyNames", "unevaluatedItems",
                                       "unevaluatedProperties"};

// A reference to any other place would lead to a schema that escaped the limits.
bool points_at_subschema(std::string_view reference) {
  const auto steps = split(reference, '/');
  if (steps.empty() || steps[0] != "#") return false;
  for (size_t i = 1; i < steps.size(); ++i) {
    if (std::count(kWithOneSchema.begin(), kWithOneSchema.end(), steps[i]) > 0) continue;
    if (std::count(kWithSeveralSchemas.begin(), kWithSeveralSchemas.end(), steps[i]) == 0) return false;
    if (++i == steps.size()) return false;
  }
  return true;
}

// XGrammar tracks a small divisor's remainder, or lists the multiples in a short range.
bool has_simple_multiple(const Json& schema) {
  const Json& divisor = json_member(schema, "multipleOf");
  if (json_member(schema, "type") != "integer" || !divisor.is_number_integer() || divisor > 1024) return false;
  if (schema.contains("exclusiveMinimum") || schema.contains("exclusiveMaximum")) return false;
  const Json& low = json_member(schema, "minimum");
  const Json& high = json_member(schema, "maximum");
  if (!low.is_number() || !high.is_number()) return low.is_null() && high.is_null();
  return high.get<double>() - low.get<double>() < 10'000;
}

// About how many characters a pattern has once its counted repetitions are written out.
size_t unrolled_size(std::string_view pattern) {
  std::vector<size_t> groups = {0};
  size_t last = 1;
  for (size_t i = 0; i < pattern.size() && groups.back() <= kMaxPatternSize; ++i) {
    if (pattern[i] == '(') {
      groups.push_back(1);
      if (groups.size() > kMaxSchemaDepth) fail("a pattern nests more than {} groups", kMaxSchemaDepth);
    } else if (pattern[i] == '{') {
      const std::string_view range = pattern.substr(i, pattern.find('}', i) - i);
      const size_t bound = range.find_last_not_of("0123456789", range.find_last_of("0123456789")) + 1;
      size_t count = 1;
      if (std::from_chars(range.begin() + bound, range.end(), count).ec == std::errc::result_out_of_range)
        return SIZE_MAX;
      groups.back() += last * std::min(count, kMaxPatternSize + 1);
      last *= std::min(count, kMaxPatternSize + 1);
    } else if (pattern[i] == ')' && groups.size() > 1) {
      last = groups.back();
      groups.pop_back();
      groups.back() += last;
    } else {
      i += static_cast<size_t>(pattern[i] == '\\');
      groups.back() += last = 1;
    }
  }
  return *std::max_element(groups.begin(), groups.end());
}

// XGrammar allows only the properties that a schema lists.
void complete_object(Json& schema) {
  const Json required = json_member(schema, "required");
  if (required.size() > kMaxProperties || json_member(schema, "properties").size() > kMaxProperties) {
    fail("an object has more than {} properties", kMaxProperties);
  }
  for (const Json& name : required) {
    if (!name.is_string()) fail("'required' must be a list of names");
    if (!schema["properties"].is_null() && !schema["properties"].is_object()) fail("'properties' must be an object");
    schema["properties"].emplace(name.get<std::string>(), Json::object());
  }
  const Json& types = json_member(schema, "type");
  const bool is_object = std::find(types.begin(), types.end(), "object") != types.end();
  const bool is_array = std::find(types.begin(), types.end(), "array") != types.end();
  if (is_object && !schema.contains("properties") && !schema.contains("patternProperties")) {
    schema.emplace("additionalProperties", true);
  }
  if (is_array && !schema.contains("prefixItems")) schema.emplace("items", true);
}

}  // namespace

void SchemaPreparation::count(size_t items, size_t text_bytes) {
  items_ += items;
  text_bytes_ += text_bytes;
  if (items_ > kMaxSchemaItems) fail("it has more than {} subschemas and enum values", kMaxSchemaItems);
  if (text_bytes_ > kMaxSchemaText) fail("its names, values and patterns exceed {} bytes", kMaxSchemaText);
}

// XGrammar would pass over these, with a warning at most.
void SchemaPreparation::drop_unenforceable(Json& schema) const {
  const auto drop = [&](const char* keyword, const char* circumstance) {
    if (!schema.contains(keyword)) return;
    if (unenforceable_ == Unenforceable::kRefuse) fail("'{}'{} cannot be enforced", keyword, circumstance);
    schema.erase(keyword);
  };
  for (const char* keyword : {"not", "if", "contains", "dependentRequired", "dependentSchemas"}) drop(keyword, "");
  if (json_member(schema, "uniqueItems") != false) drop("uniqueItems", "");
  if (json_member(schema, "allOf").size() > 1) drop("allOf", " with several schemas");
  if (!has_simple_multiple(schema)) drop("multipleOf", " with this type, size or range");
  if (!points_at_subschema(Field(schema)["$ref"].string_or("#")))
    drop("$ref", " to anything but a part of this schema");
  if (schema.contains("pattern") || schema.contains("format")) {
    for (const char* keyword : {"minLength", "maxLength"}) drop(keyword, " beside a pattern or format");
  }
  if (schema.contains("properties")) {
    for (const char* keyword : {"anyOf", "oneOf", "allOf", "$ref"}) drop(keyword, " beside 'properties' or 'required'");
  }
}

void SchemaPreparation::check_limits(Json& schema) {
  for (const char* keyword : {"minLength", "minItems", "minProperties"}) {
    const Json& bound = json_member(schema, keyword);
    if (bound.is_number() && bound > kMaxCount) fail("'{}' is above {}", keyword, kMaxCount);
  }
  // No reply is that long.
  for (const char* keyword : {"maxLength", "maxItems", "maxProperties"}) {
    if (json_member(schema, keyword).is_number() && json_member(schema, keyword) > kMaxCount) schema.erase(keyword);
  }
  const auto check_pattern = [this](std::string_view pattern) {
    const size_t size = pattern.size() > kMaxPatternSize ? SIZE_MAX : unrolled_size(pattern);
    if (size > kMaxPatternSize) fail("a pattern with its repetitions is longer than {} characters", kMaxPatternSize);
    count(0, size);
  };
  check_pattern(Field(schema)["pattern"].string_or(""));
  for (const auto& entry : json_member(schema, "patternProperties").items()) check_pattern(entry.key());
  for (const auto& entry : json_member(schema, "properties").items()) count(0, entry.key().size());
  for (const char* keyword : {"enum", "const"}) {
    if (schema.contains(keyword)) count(schema[keyword].size(), dump_json(schema[keyword]).size());
  }
}

void SchemaPreparation::prepare(Json& schema, int depth) {
  if (depth > kMaxSchemaDepth) fail("it nests more than {} levels deep", kMaxSchemaDepth);
  count(1, 0);
  if (!schema.is_object()) return;
  for (const char* annotation : {"description", "title", "examples", "default"}) schema.erase(annotation);
  complete_object(schema);
  drop_unenforceable(schema);
  check_limits(schema);
  for (const char* keyword : kWithSeveralSchemas) {
    if (!schema.contains(keyword)) continue;
    for (Json& member : schema[keyword]) prepare(member, depth + 1);
  }
  for (const char* keyword : kWithOneSchema) {
    if (schema.contains(keyword)) prepare(schema[keyword], depth + 1);
  }
}

}  // namespace lockstep
