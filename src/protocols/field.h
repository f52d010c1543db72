#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/integers.h"
#include "base/json.h"

namespace lockstep {

// A place in a request body, which must outlive it. Null counts as absent. A value of the wrong type, or an absent
// one read without a fallback, is a 400 that names the place.
class Field {
 public:
  static constexpr size_t kMaxItems = 100'000;

  Field() = default;
  explicit Field(const Json& body);

  explicit operator bool() const { return value_ != nullptr; }
  Field operator[](std::string_view key) const;
  // This field if it is present, else `other`.
  Field otherwise(const Field& other) const { return *this ? *this : other; }

  // The one of several names for a setting that is given. Two that differ are a 400, unless one is -1 for "not set".
  static Field one_of_aliases(std::initializer_list<Field> aliases);

  bool is_string() const;
  bool is_array() const;
  bool is_object() const;
  // Present, and neither false, zero nor empty.
  bool is_set() const;
  bool starts_with_number() const;
  // `values` is a JSON list.
  bool is_among(std::string_view values) const;

  const std::string& string() const;
  std::string string_or(std::string_view fallback) const;
  std::string one_of(std::initializer_list<std::string_view> allowed) const;
  bool boolean_or(bool fallback) const;
  float number_or(float fallback) const;
  int64_t integer_or(int64_t fallback, int64_t lowest, int64_t highest = std::numeric_limits<int64_t>::max()) const;
  // A count that saturates: any larger one means the same.
  int count_or(int fallback) const;
  // A count, or -1 for the largest.
  int limit_or(int fallback) const;
  // Any signed or unsigned 64-bit integer.
  uint64_t bits() const;
  std::vector<TokenId> token_ids(int vocabulary) const;

  // Both are empty for an absent field.
  std::vector<Field> items(size_t most = kMaxItems) const;
  std::vector<std::pair<std::string, Field>> members(size_t most = kMaxItems) const;

  const Json& object() const;
  std::string dump() const;

  // `problem` continues a sentence that starts with the field's name.
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  Field(const Json* value, std::string path);
  void expect(bool matches, std::string_view what) const;

  const Json* value_ = nullptr;
  std::string path_;
};

// These two read a model's call arguments, and give nothing if those are not a JSON object.
std::optional<std::string> compact_json_object(std::string_view text);
std::optional<std::string> string_member(std::string_view text, std::string_view name);

}  // namespace lockstep
