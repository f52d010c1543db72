// What a request holds its reply to.
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>

#include "base/strings.h"
#include "protocols/api_call.h"

namespace lockstep {
namespace {

using Kind = GrammarSpec::Kind;

constexpr size_t kMaxSchemaBytes = size_t{256} << 10;
constexpr std::string_view kStrictKey = "disable_additional_properties";
// vLLM's choice of an implementation, which a client sends if it serialises vLLM's own class.
constexpr std::string_view kIdleKeys = "disable_fallback _backend _backend_was_auto";

void check_size(const Field& field, size_t bytes, std::string_view what) {
  if (bytes > kMaxSchemaBytes) field.refuse("has {} bytes; the limit for {} is {}", bytes, what, kMaxSchemaBytes);
}

GrammarSpec read_json(const Field& schema) {
  if (!schema.is_string()) return {.kind = Kind::kJsonSchema, .text = read_schema(schema)};
  Json parsed;
  try {
    parsed = parse_request_json(schema.string(), schema.path());
  } catch (const Error& error) {
    throw InvalidField(error.what(), schema.path());
  }
  if (!parsed.is_object()) schema.refuse("must hold a JSON object");
  return read_json(Field::at(schema.path(), parsed));
}

GrammarSpec read_text(const Field& field, Kind kind, std::string_view what) {
  check_size(field, field.string().size(), what);
  return {.kind = kind, .text = field.string()};
}

GrammarSpec read_choices(const Field& list) {
  GrammarSpec spec{.kind = Kind::kChoice};
  size_t bytes = 0;
  for (const Field& choice : list.items()) bytes += spec.choices.emplace_back(choice.string()).size();
  if (spec.choices.empty()) list.refuse("must hold at least one string");
  check_size(list, bytes, "all choices together");
  return spec;
}

std::optional<GrammarSpec> read_constraint(std::string_view key, const Field& field) {
  if (!field || key == kStrictKey || is_listed(key, kIdleKeys)) return std::nullopt;
  if (key == "json") return read_json(field);
  if (key == "regex") return read_text(field, Kind::kRegex, "a regular expression");
  if (key == "grammar") return read_text(field, Kind::kEbnf, "a grammar");
  if (key == "choice") return read_choices(field);
  if (key == "json_object") {
    return field.boolean_or(false) ? std::optional(GrammarSpec{.kind = Kind::kJsonObject}) : std::nullopt;
  }
  if (!field.is_among("[false]")) field.refuse("is not supported; use json, json_object, regex, choice or grammar");
  return std::nullopt;
}

std::optional<GrammarSpec> read_structured_outputs(const Field& outputs) {
  std::optional<GrammarSpec> spec;
  if (!outputs.is_set()) return spec;
  for (const auto& [key, field] : outputs.members()) {
    std::optional<GrammarSpec> constraint = read_constraint(key, field);
    if (constraint && spec) outputs.refuse("must have only one of json, json_object, regex, choice and grammar");
    if (constraint) spec = std::move(constraint);
  }
  if (spec) spec->is_strict = outputs[kStrictKey].boolean_or(false);
  return spec;
}

}  // namespace

std::optional<GrammarSpec> read_response_format(const Field& body, const Field& format, const Field& holder) {
  std::optional<GrammarSpec> structured = read_structured_outputs(body["structured_outputs"]);
  const std::string type = format ? format["type"].one_of({"text", "json_object", "json_schema"}) : "text";
  if (type == "text") return structured;
  if (structured) body["structured_outputs"].refuse("cannot be combined with {}", format.path());
  std::string schema = read_schema(holder["schema"].otherwise(format["schema"]));
  const bool is_strict = holder["strict"].otherwise(format["strict"]).boolean_or(false);
  if (!schema.empty()) return GrammarSpec{.kind = Kind::kJsonSchema, .text = std::move(schema), .is_strict = is_strict};
  if (type == "json_schema") holder["schema"].refuse("is required");
  return GrammarSpec{.kind = Kind::kJsonObject};
}

std::string read_schema(const Field& schema) {
  if (!schema) return {};
  std::string text = dump_json(schema.object());
  check_size(schema, text.size(), "a schema");
  return text;
}

}  // namespace lockstep
