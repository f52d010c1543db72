#include "library/options.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <vector>

#include "base/field.h"
#include "base/json.h"
#include "base/strings.h"
#include "generate/options.h"

namespace lockstep {
namespace {

void read(const Field& field, bool& value) { value = field.boolean_or(value); }
void read(const Field& field, int& value) { value = field.count_or(value); }
void read(const Field& field, int64_t& value) { value = field.integer_or(value, 0); }
void read(const Field& field, std::string& value) { value = field.string_or(value); }

void read(const Field& field, std::optional<int64_t>& value) {
  if (field) read(field, value.emplace());
}

}  // namespace

SessionOptions session_options(const std::string& model, const LlmOptions& options) try {
  SessionOptions session;
  session.model = model;
  if (options.prefix_cache) session.load.host_cache_bytes = serving_host_cache_bytes();
  for (const Option& option : option_table(session)) {
    const auto set = [&]<class Value>(Value LlmOptions::*member) {
      if constexpr (!std::is_same_v<Value, std::optional<int64_t>>) {
        option.set(options.*member);
      } else if (options.*member) {
        option.set(*(options.*member));
      }
    };
    std::visit(set, option.member);
  }
  return session;
} catch (const UsageError& error) {
  throw std::invalid_argument(error.what());
}

LlmOptions parse_llm_options(std::string_view json) try {
  const Json parsed = parse_json(json, "the options");
  if (!parsed.is_object()) fail("the options must be a JSON object");
  const Field object(parsed);
  LlmOptions options;
  SessionOptions unused;
  std::vector<std::string> known;
  for (const Option& option : option_table(unused)) {
    std::visit([&](auto member) { read(object[option.name], options.*member); }, option.member);
    known.emplace_back(option.name);
  }
  for (const auto& [name, value] : object.members()) {
    if (std::ranges::count(known, name) == 0) fail("unknown option '{}'{}", name, did_you_mean(name, known));
  }
  return options;
} catch (const Error& error) {
  throw std::invalid_argument(error.what());
}

}  // namespace lockstep
