#include "cli/constraint_flags.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "base/strings.h"

namespace lockstep {
namespace {

std::string read_schema(const std::string& argument) {
  const bool is_inline = trim(argument).starts_with('{');
  const std::string source = is_inline ? "--schema" : argument;
  const Json schema = is_inline ? parse_json(argument, source) : read_json_file(argument);
  if (!schema.is_object()) fail<UsageError>("{}: a schema must be a JSON object", source);
  return dump_json(schema);
}

std::string read_grammar(const std::string& argument) {
  if (argument.find("::=") != std::string::npos) return argument;
  std::string text = read_text_file(argument);
  if (trim(text).empty()) fail<UsageError>("{}: the grammar is empty", argument);
  return text;
}

}  // namespace

void ConstraintFlags::declare(Flags& flags) {
  flags.heading("Structured output");
  flags.option("--schema", schema_, "Reply with JSON of this schema, given as a file or as text").value("FILE");
  flags.toggle("--strict", strict_, "Allow no properties that the schema does not list or ask for");
  flags.toggle("--json-object", json_object_, "Reply with any JSON object");
  flags.option("--regex", regex_, "Reply with a match of this regular expression").value("PATTERN");
  flags.option("--choice", choices_, "Reply with one of these texts; repeat it for each");
  flags.option("--grammar", grammar_, "Reply in this EBNF grammar, given as a file or as text").value("FILE");
  flags.heading();
}

std::optional<GrammarSpec> ConstraintFlags::read() const {
  using Kind = GrammarSpec::Kind;
  if (strict_ && schema_.empty()) fail<UsageError>("--strict needs --schema");
  std::vector<GrammarSpec> given;
  if (!schema_.empty())
    given.push_back({.kind = Kind::kJsonSchema, .text = read_schema(schema_), .is_strict = strict_});
  if (json_object_) given.push_back({.kind = Kind::kJsonObject});
  if (!regex_.empty()) given.push_back({.kind = Kind::kRegex, .text = regex_});
  if (!choices_.empty()) given.push_back({.kind = Kind::kChoice, .choices = choices_});
  if (!grammar_.empty()) given.push_back({.kind = Kind::kEbnf, .text = read_grammar(grammar_)});
  if (given.size() > 1) fail<UsageError>("give only one of --schema, --json-object, --regex, --choice and --grammar");
  return given.empty() ? std::nullopt : std::optional(std::move(given.front()));
}

}  // namespace lockstep
