#include "model/config.h"

#include <fnmatch.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/log.h"

namespace lockstep {

struct Config::Document {
  const Json root;
  std::set<const Json*> known;
  std::set<const Json*> opened;  // objects whose keys are known one by one
};

Config::Config(Json values, std::string source)
    : document_(new Document{.root = std::move(values)}), values_(&document_->root), source_(std::move(source)) {
  if (!values_->is_object()) refuse("expected a JSON object");
}

Config::Config(const Config& parent, std::string_view key, const Json& values)
    : document_(parent.document_),
      values_(&values),
      source_(parent.source_),
      path_(fmt::format("{}{}.", parent.path_, key)) {}

Config Config::read(const std::filesystem::path& path) { return {read_json_file(path), path.string()}; }

const Json* Config::find(std::string_view key) const {
  const auto entry = values_->find(std::string(key));
  return entry == values_->end() || entry->is_null() ? nullptr : &*entry;
}

bool Config::is_null(std::string_view key) const { return values_->contains(std::string(key)) && !has(key); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : values_->items()) keys.push_back(entry.key());
  return keys;
}

std::string_view Config::first_of(std::initializer_list<std::string_view> keys) const {
  const auto* found = std::ranges::find_if(keys, [&](std::string_view key) { return has(key); });
  if (found == keys.end()) return *keys.begin();
  for (const std::string_view key : keys) {
    if (has(key) && require(key) != require(*found)) refuse("\"{}\" and \"{}\" disagree", *found, key);
  }
  return *found;
}

const Json& Config::require(std::string_view key) const {
  const Json* value = find(key);
  if (value == nullptr) refuse("\"{}\" is missing", key);
  document_->known.insert(value);
  return *value;
}

void Config::refuse_value(std::string_view key, std::string_view expected) const {
  refuse("\"{}\" must be {}, not {}", key, expected, dump_json(require(key)).substr(0, 60));
}

int Config::to_integer(std::string_view key, const Json& value) const {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (!(std::abs(number) <= INT_MAX) || number != std::floor(number)) refuse_value(key, "a 32-bit integer");
  return static_cast<int>(number);
}

int Config::count(std::string_view key, int limit, std::optional<int> fallback) const {
  const int value = fallback && !has(key) ? *fallback : to_integer(key, require(key));
  if (value < 1 || value > limit) refuse("\"{}\" must be from 1 to {}, not {}", key, limit, value);
  return value;
}

int Config::integer(std::string_view key, int fallback) const {
  return has(key) ? to_integer(key, require(key)) : fallback;
}

double Config::real(std::string_view key, std::optional<double> fallback) const {
  if (fallback && !has(key)) return *fallback;
  const Json& value = require(key);
  if (!value.is_number() || !(std::abs(value.get<double>()) < 1e30)) refuse_value(key, "a number");
  return value.get<double>();
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = real(key, fallback);
  if (value <= 0) refuse_value(key, "above zero");
  return value;
}

bool Config::flag(std::string_view key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!require(key).is_boolean()) refuse_value(key, "true or false");
  return require(key).get<bool>();
}

std::string Config::text(std::string_view key, const std::optional<std::string>& fallback) const {
  if (fallback && !has(key)) return *fallback;
  if (!require(key).is_string()) refuse_value(key, "a string");
  return require(key).get<std::string>();
}

std::vector<int> Config::integers(std::string_view key) const {
  std::vector<int> values;
  if (!has(key)) return values;
  for (const Json& item : require(key)) values.push_back(to_integer(key, item));
  return values;
}

std::vector<std::vector<int>> Config::integer_lists(std::string_view key) const {
  std::vector<std::vector<int>> lists;
  if (!has(key)) return lists;
  for (const Json& list : require(key)) {
    if (!list.is_array()) refuse_value(key, "a list of lists");
    lists.emplace_back();
    for (const Json& item : list) lists.back().push_back(to_integer(key, item));
  }
  return lists;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> values;
  if (!has(key)) return values;
  for (const Json& item : require(key)) {
    if (!item.is_string()) refuse_value(key, "a list of strings");
    values.push_back(item.get<std::string>());
  }
  return values;
}

Config Config::child(std::string_view key) const {
  if (!has(key)) return {Json::object(), source_};
  if (!require(key).is_object()) refuse_value(key, "an object");
  document_->opened.insert(find(key));
  return {*this, key, require(key)};
}

void Config::ignore(std::initializer_list<const char*> patterns) const {
  for (const auto& entry : values_->items()) {
    const auto matches = [&](const char* pattern) { return fnmatch(pattern, entry.key().c_str(), 0) == 0; };
    if (std::ranges::any_of(patterns, matches)) document_->known.insert(&entry.value());
  }
}

void Config::expect(std::string_view key, std::string_view json) const {
  if (has(key) && require(key) != parse_json(json, key)) {
    refuse("\"{}{}\" is {}, but only {} is supported", path_, key, dump_json(require(key)).substr(0, 60), json);
  }
}

bool Config::is_known(std::string_view key) const { return document_->known.contains(find(key)); }

void Config::refuse_unknown_keys() const {
  for (const auto& [key, value] : values_->items()) {
    if (document_->opened.contains(&value)) {
      Config(*this, key, value).refuse_unknown_keys();
    } else if (!value.empty() && !document_->known.contains(&value)) {
      refuse("the setting \"{}\" ({}) is not supported; if it has no effect on the results, remove it from the file",
             escape_controls((path_ + key).substr(0, 120)), dump_json(value).substr(0, 60));
    }
  }
}

Config Config::first_layers(int layers) const {
  const int all = integer("num_hidden_layers", 0);
  if (layers < 1 || layers > all) fail<UsageError>("{} has {} layers, so it cannot be cut to {}", source_, all, layers);
  Json cut = json();
  cut["num_hidden_layers"] = layers;
  for (const char* key : {"layer_types", "mlp_layer_types", "indexer_types"}) {
    std::vector<std::string> types = texts(key);
    if (std::ssize(types) <= layers) continue;
    types.resize(layers);
    cut[key] = types;
  }
  for (const char* key : {"kda_layers", "full_attn_layers"}) {
    std::vector<int> listed = child("linear_attn_config").integers(key);
    if (std::erase_if(listed, [&](int layer) { return layer > layers; }) > 0) cut["linear_attn_config"][key] = listed;
  }
  return {std::move(cut), source_};
}

}  // namespace lockstep
