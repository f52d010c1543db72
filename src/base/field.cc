#include "base/field.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "base/log.h"

namespace lockstep {
namespace {

constexpr size_t kQuotedBytes = 64;  // of a key or a value, in a message

// Some clients write every number with a fraction, as in 100.0.
std::optional<int64_t> as_integer(const Json& value) {
  if (value.is_number_unsigned()) return static_cast<int64_t>(std::min<uint64_t>(value.get<uint64_t>(), INT64_MAX));
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) > 0x1p62) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::string member_path(const std::string& parent, std::string_view key) {
  key = key.substr(0, kQuotedBytes);
  if (parent.empty()) return std::string(key);
  std::string path;
  path.reserve(parent.size() + 1 + key.size());
  path.append(parent).append(1, '.').append(key);
  return path;
}

}  // namespace

struct Field::Document {
  const Json root;
  const std::string source;
  std::unordered_set<const Json*> known;
  std::unordered_set<const Json*> opened;  // objects whose members are known one by one
};

Field::Field(const Json& body) : value_(&body) { require(is_object(), "a JSON object"); }

Field::Field(Json values, std::string source)
    : document_(new Document{.root = std::move(values), .source = std::move(source)}), value_(&document_->root) {
  if (!is_object()) refuse("expected a JSON object");
}

Field::Field(std::shared_ptr<Document> document, const Json& value, std::string path)
    : document_(std::move(document)), value_(value.is_null() ? nullptr : &value), path_(std::move(path)) {}

Field Field::read(const std::filesystem::path& path) { return {read_json_file(path), path.string()}; }

const std::string& Field::source() const { return document_->source; }

const Json& Field::json() const {
  static const Json kAbsent;
  return *this ? *value_ : kAbsent;
}

// The value, which is known from now on.
const Json& Field::take() const {
  if (document_ && *this) document_->known.insert(value_);
  return json();
}

// An object, or null for an absent one.
const Json& Field::look_inside() const {
  if (document_ && *this) document_->opened.insert(value_);
  return *this ? object() : json();
}

void Field::refuse(std::string_view problem) const {
  if (!document_) throw InvalidField(fmt::format("{} {}", path_.empty() ? "the request body" : path_, problem), path_);
  if (path_.empty()) fail("{}: {}", source(), problem);
  fail("{}: \"{}\" {}", source(), escape_controls(path_), problem);
}

void Field::require(bool matches, std::string_view expected) const {
  if (matches) return;
  if (!*this) refuse("is {} and must be {}", document_ ? "missing" : "required", expected);
  refuse("must be {}{}", expected, document_ ? ", not " + dump().substr(0, kQuotedBytes) : "");
}

Field Field::operator[](std::string_view key) const {
  // A request looks up some 200 keys, so it skips the tracking.
  const Json& object = !document_ && *this && value_->is_object() ? *value_ : look_inside();
  return {document_, json_member(object, key), member_path(path_, key)};
}

bool Field::is_null(std::string_view key) const { return !has(key) && json().contains(std::string(key)); }

Field Field::one_of_aliases(const std::vector<Field>& aliases) {
  const Field* given = &aliases.front();
  for (const Field& alias : aliases) {
    if (alias.take().is_null()) continue;
    if (!*given || given->dump() == "-1") {
      given = &alias;
    } else if (alias.dump() != "-1" && alias.json() != given->json()) {
      alias.refuse("is another name for {}, and the two disagree", given->path_);
    }
  }
  return *given;
}

Field Field::first_of(std::initializer_list<std::string_view> aliases) const {
  std::vector<Field> fields;
  for (const std::string_view key : aliases) fields.push_back((*this)[key]);
  return one_of_aliases(fields);
}

bool Field::is_string() const { return json().is_string(); }
bool Field::is_array() const { return json().is_array(); }
bool Field::is_object() const { return json().is_object(); }
bool Field::starts_with_number() const { return is_array() && !value_->empty() && value_->front().is_number(); }

bool Field::is_among(std::string_view values) const {
  const Json list = parse_json(values, "");
  return *this && std::find(list.begin(), list.end(), *value_) != list.end();
}

bool Field::is_set() const {
  if (json().is_boolean()) return value_->get<bool>();
  if (json().is_number()) return value_->get<double>() != 0;
  return is_string() ? !string().empty() : !json().empty();
}

const Json& Field::object() const {
  require(is_object(), "an object");
  return take();
}

const std::string& Field::string() const {
  require(is_string(), "a string");
  return take().get_ref<const std::string&>();
}

std::string Field::one_of(std::initializer_list<std::string_view> allowed) const {
  if (is_string() && std::find(allowed.begin(), allowed.end(), string()) != allowed.end()) return string();
  const std::string names = fmt::format("\"{}\"", fmt::join(allowed, "\", \""));
  if (is_string()) refuse("\"{}\" is not supported; use one of {}", string().substr(0, kQuotedBytes), names);
  refuse("must be one of " + names);
}

bool Field::boolean_or(bool fallback) const {
  if (!*this) return fallback;
  require(value_->is_boolean(), "true or false");
  return take().get<bool>();
}

float Field::number_or(float fallback) const {
  if (!*this) return fallback;
  require(value_->is_number() && std::abs(value_->get<double>()) <= std::numeric_limits<float>::max(), "a number");
  return take().get<float>();
}

double Field::real(std::optional<double> fallback) const {
  if (!*this && fallback) return *fallback;
  require(json().is_number() && std::abs(value_->get<double>()) < 1e30, "a number");
  return take().get<double>();
}

double Field::positive(std::optional<double> fallback) const {
  require(real(fallback) > 0, "above zero");
  return real(fallback);
}

int Field::integer_or(int fallback) const {
  if (!*this) return fallback;
  const int64_t number = as_integer(take()).value_or(INT64_MAX);
  require(number >= -INT_MAX && number <= INT_MAX, "a 32-bit integer");
  return static_cast<int>(number);
}

int64_t Field::integer_or(int64_t fallback, int64_t lowest, int64_t highest) const {
  if (!*this) return fallback;
  const std::optional<int64_t> number = as_integer(take());
  if (number && *number >= lowest && *number <= highest) return *number;
  if (highest == INT64_MAX) refuse("must be an integer, {} or more", lowest);
  refuse("must be an integer from {} to {}", lowest, highest);
}

int Field::count(int limit, std::optional<int> fallback) const {
  require(*this || fallback, "an integer");
  const int number = integer_or(fallback.value_or(0));
  if (number < 1 || number > limit) refuse("must be from 1 to {}, not {}", limit, number);
  return number;
}

int Field::count_or(int fallback) const {
  return static_cast<int>(std::min<int64_t>(integer_or(fallback, 0), INT_MAX));
}

int Field::limit_or(int fallback) const { return integer_or(fallback, -1) < 0 ? INT_MAX : count_or(fallback); }

uint64_t Field::bits() const {
  if (take().is_number_unsigned()) return value_->get<uint64_t>();
  const std::optional<int64_t> number = as_integer(json());
  require(number.has_value(), "an integer of at most 64 bits");
  return static_cast<uint64_t>(number.value_or(0));
}

std::vector<TokenId> Field::token_ids(int vocabulary) const {
  require(is_array(), "an array of token ids");
  std::vector<TokenId> ids;
  ids.reserve(value_->size());
  for (const Json& item : take()) {
    const int64_t id = as_integer(item).value_or(-1);
    if (id < 0 || id >= vocabulary) {
      refuse("must hold token ids from 0 to {}, which item {} is not", vocabulary - 1, ids.size());
    }
    ids.push_back(static_cast<TokenId>(id));
  }
  return ids;
}

// In the next two, iterating over a single value visits that value.
std::vector<int> Field::integers() const {
  std::vector<int> numbers;
  for (const Json& item : take()) {
    require(!item.is_null(), "a list of integers");
    numbers.push_back(Field(document_, item, path_).integer_or(0));
  }
  return numbers;
}

std::vector<std::string> Field::strings() const {
  std::vector<std::string> texts;
  for (const Json& item : take()) {
    require(item.is_string(), "a list of strings");
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

std::vector<Field> Field::items(size_t most) const {
  require(!*this || is_array(), "an array");
  if (json().size() > most) refuse("has {} items; the limit is {}", json().size(), most);
  std::vector<Field> items;
  for (const Json& item : take()) items.push_back({document_, item, fmt::format("{}[{}]", path_, items.size())});
  return items;
}

std::vector<std::pair<std::string, Field>> Field::members(size_t most) const {
  if (look_inside().size() > most) refuse("has {} keys; the limit is {}", json().size(), most);
  std::vector<std::pair<std::string, Field>> members;
  for (const auto& [key, value] : json().items()) {
    members.emplace_back(key, Field(document_, value, member_path(path_, key)));
  }
  return members;
}

void Field::expect(std::string_view supported) const {
  if (!*this || take() == parse_json(supported, path_)) return;
  refuse("is {}, but only {} is supported", dump().substr(0, kQuotedBytes), supported);
}

void Field::ignore(std::initializer_list<const char*> patterns) const {
  for (const auto& member : look_inside().items()) {
    const auto matches = [&](const char* pattern) { return fnmatch(pattern, member.key().c_str(), 0) == 0; };
    if (std::ranges::any_of(patterns, matches)) document_->known.insert(&member.value());
  }
}

bool Field::is_known() const { return *this && document_->known.contains(value_); }

void Field::refuse_unknown_keys() const {
  for (const auto& [key, member] : members()) {
    if (document_->opened.contains(member.value_)) {
      member.refuse_unknown_keys();
    } else if (!member.json().empty() && !member.is_known()) {
      member.refuse("({}) is not a supported setting; if it has no effect on the results, remove it from the file",
                    member.dump().substr(0, kQuotedBytes));
    }
  }
}

}  // namespace lockstep
