#include "protocols/field.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "protocols/api_error.h"

namespace lockstep {
namespace {

// Some clients write every number with a fraction, as in 100.0.
std::optional<int64_t> as_integer(const Json& value) {
  constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
  if (value.is_number_unsigned()) return static_cast<int64_t>(std::min<uint64_t>(value.get<uint64_t>(), kHighest));
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > 0x1p62) return std::nullopt;
  return static_cast<int64_t>(number);
}

}  // namespace

Field::Field(const Json& body) : value_(&body) { expect(is_object(), "a JSON object"); }

Field::Field(const Json* value, std::string path)
    : value_(value == nullptr || value->is_null() ? nullptr : value), path_(std::move(path)) {}

void Field::refuse(std::string_view problem) const {
  throw ApiError(400, fmt::format("{} {}", path_.empty() ? "the request body" : path_, problem), "", path_);
}

void Field::expect(bool matches, std::string_view what) const {
  if (!matches) refuse(fmt::format("{} {}", *this ? "must be" : "is required and must be", what));
}

Field Field::operator[](std::string_view key) const {
  const Json* found = nullptr;
  if (*this) {
    for (const auto& [name, value] : object().get_ref<const Json::object_t&>()) {
      if (name == key) found = &value;
    }
  }
  return {found, path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

Field Field::one_of_aliases(std::initializer_list<Field> aliases) {
  const Field* given = aliases.begin();
  for (const Field& alias : aliases) {
    if (!alias) continue;
    if (!*given || given->dump() == "-1") {
      given = &alias;
    } else if (alias.dump() != "-1" && *alias.value_ != *given->value_) {
      alias.refuse(fmt::format("is another name for {}, which has a different value", given->path_));
    }
  }
  return *given;
}

bool Field::is_string() const { return *this && value_->is_string(); }
bool Field::is_array() const { return *this && value_->is_array(); }
bool Field::is_object() const { return *this && value_->is_object(); }
bool Field::starts_with_number() const { return is_array() && !value_->empty() && value_->front().is_number(); }

bool Field::is_among(std::string_view values) const {
  const Json list = parse_json(values, "");
  return *this && std::find(list.begin(), list.end(), *value_) != list.end();
}

bool Field::is_set() const {
  if (!*this) return false;
  if (value_->is_boolean()) return value_->get<bool>();
  if (value_->is_number()) return value_->get<double>() != 0;
  return is_string() ? !string().empty() : !value_->empty();
}

const std::string& Field::string() const {
  expect(is_string(), "a string");
  return value_->get_ref<const std::string&>();
}

std::string Field::string_or(std::string_view fallback) const { return *this ? string() : std::string(fallback); }

std::string Field::one_of(std::initializer_list<std::string_view> allowed) const {
  if (is_string() && std::find(allowed.begin(), allowed.end(), string()) != allowed.end()) return string();
  std::string names;
  for (const std::string_view name : allowed) names += fmt::format("{}\"{}\"", names.empty() ? "" : ", ", name);
  if (is_string()) refuse(fmt::format("\"{}\" is not supported; use one of {}", string().substr(0, 64), names));
  refuse("must be one of " + names);
}

bool Field::boolean_or(bool fallback) const {
  if (!*this) return fallback;
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

float Field::number_or(float fallback) const {
  if (!*this) return fallback;
  expect(value_->is_number() && std::abs(value_->get<double>()) <= std::numeric_limits<float>::max(), "a number");
  return value_->get<float>();
}

int64_t Field::integer_or(int64_t fallback, int64_t lowest, int64_t highest) const {
  if (!*this) return fallback;
  const std::optional<int64_t> number = as_integer(*value_);
  if (number && *number >= lowest && *number <= highest) return *number;
  if (highest == std::numeric_limits<int64_t>::max()) refuse(fmt::format("must be an integer, {} or more", lowest));
  refuse(fmt::format("must be an integer from {} to {}", lowest, highest));
}

int Field::count_or(int fallback) const {
  return static_cast<int>(std::min<int64_t>(integer_or(fallback, 0), std::numeric_limits<int>::max()));
}

int Field::limit_or(int fallback) const {
  return integer_or(fallback, -1) < 0 ? std::numeric_limits<int>::max() : count_or(fallback);
}

uint64_t Field::bits() const {
  if (*this && value_->is_number_unsigned()) return value_->get<uint64_t>();
  const std::optional<int64_t> number = *this ? as_integer(*value_) : std::nullopt;
  expect(number.has_value(), "an integer of at most 64 bits");
  return static_cast<uint64_t>(number.value_or(0));
}

std::vector<TokenId> Field::token_ids(int vocabulary) const {
  expect(is_array(), "an array of token ids");
  std::vector<TokenId> ids;
  ids.reserve(value_->size());
  for (const Json& item : value_->get_ref<const Json::array_t&>()) {
    const int64_t id = as_integer(item).value_or(-1);
    if (id < 0 || id >= vocabulary) {
      refuse(fmt::format("must hold token ids from 0 to {}, which item {} is not", vocabulary - 1, ids.size()));
    }
    ids.push_back(static_cast<TokenId>(id));
  }
  return ids;
}

std::vector<Field> Field::items(size_t most) const {
  if (!*this) return {};
  expect(is_array(), "an array");
  if (value_->size() > most) refuse(fmt::format("has {} items; the limit is {}", value_->size(), most));
  std::vector<Field> items;
  for (const Json& item : value_->get_ref<const Json::array_t&>()) {
    items.push_back({&item, fmt::format("{}[{}]", path_, items.size())});
  }
  return items;
}

std::vector<std::pair<std::string, Field>> Field::members(size_t most) const {
  if (!*this) return {};
  if (object().size() > most) refuse(fmt::format("has {} keys; the limit is {}", value_->size(), most));
  std::vector<std::pair<std::string, Field>> members;
  for (const auto& [name, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(name, Field(&value, fmt::format("{}.{}", path_, name.substr(0, 64))));
  }
  return members;
}

const Json& Field::object() const {
  expect(is_object(), "an object");
  return *value_;
}

std::string Field::dump() const { return *this ? dump_json(*value_) : "null"; }

std::optional<std::string> compact_json_object(std::string_view text) {
  try {
    return Field(parse_json(text, "")).dump();
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<std::string> string_member(std::string_view text, std::string_view name) {
  try {
    return Field(parse_json(text, ""))[name].string();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace lockstep
