#include "formats/gguf_metadata.h"

#include "base/error.h"

namespace lockstep {
namespace {

bool holds_reals(GgufType type) { return type == GgufType::kF32 || type == GgufType::kF64; }
bool holds_integers(GgufType type) {
  return !holds_reals(type) && type != GgufType::kString && type != GgufType::kArray;
}

[[noreturn]] void fail_kind(std::string_view key, std::string_view kind) {
  fail("the GGUF key '{}' should hold {}", key, kind);
}

template <class T>
T required(std::optional<T> value, std::string_view key) {
  if (!value) fail("the GGUF file lacks the key '{}'", key);
  return std::move(*value);
}

template <class T>
std::optional<T> scalar(const GgufValue* value, std::vector<T> GgufValue::*list, std::string_view key,
                        std::string_view kind) {
  if (value == nullptr) return std::nullopt;
  if (value->is_array || (value->*list).size() != 1) fail_kind(key, kind);
  return (value->*list).front();
}

}  // namespace

const GgufValue* GgufMetadata::find(std::string_view key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : &found->second;
}

std::optional<int64_t> GgufMetadata::find_integer(std::string_view key) const {
  return scalar(find(key), &GgufValue::integers, key, "an integer");
}

std::optional<double> GgufMetadata::find_real(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value != nullptr && holds_integers(value->type)) return static_cast<double>(get_integer(key));
  return scalar(value, &GgufValue::reals, key, "a number");
}

std::optional<bool> GgufMetadata::find_bool(std::string_view key) const {
  const std::optional<int64_t> value = scalar(find(key), &GgufValue::integers, key, "true or false");
  return value ? std::optional(*value != 0) : std::nullopt;
}

std::optional<std::string> GgufMetadata::find_string(std::string_view key) const {
  return scalar(find(key), &GgufValue::strings, key, "a string");
}

int64_t GgufMetadata::get_integer(std::string_view key) const { return required(find_integer(key), key); }
double GgufMetadata::get_real(std::string_view key) const { return required(find_real(key), key); }

std::span<const int64_t> GgufMetadata::integers(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return {};
  if (!holds_integers(value->type)) fail_kind(key, "integers");
  return value->integers;
}

std::span<const double> GgufMetadata::reals(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return {};
  if (!holds_reals(value->type)) fail_kind(key, "floating-point numbers");
  return value->reals;
}

std::span<const std::string> GgufMetadata::strings(std::string_view key) const {
  const GgufValue* value = find(key);
  if (value == nullptr) return {};
  if (value->type != GgufType::kString) fail_kind(key, "strings");
  return value->strings;
}

void GgufMetadata::set(std::string_view key, GgufValue value) { entries_[std::string(key)] = std::move(value); }

void GgufMetadata::set_integer(std::string_view key, int64_t value, GgufType type) {
  set(key, {.type = type, .integers = {value}});
}

void GgufMetadata::set_real(std::string_view key, double value) {
  set(key, {.type = GgufType::kF32, .reals = {static_cast<float>(value)}});
}

void GgufMetadata::set_bool(std::string_view key, bool value) { set_integer(key, value ? 1 : 0, GgufType::kBool); }

void GgufMetadata::set_string(std::string_view key, std::string value) {
  set(key, {.type = GgufType::kString, .strings = {std::move(value)}});
}

void GgufMetadata::set_integers(std::string_view key, std::vector<int64_t> values, GgufType type) {
  set(key, {.type = type, .is_array = true, .integers = std::move(values)});
}

void GgufMetadata::set_reals(std::string_view key, std::vector<double> values) {
  set(key, {.type = GgufType::kF32, .is_array = true, .reals = std::move(values)});
}

void GgufMetadata::set_strings(std::string_view key, std::vector<std::string> values) {
  set(key, {.type = GgufType::kString, .is_array = true, .strings = std::move(values)});
}

}  // namespace lockstep
