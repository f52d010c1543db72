#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "base/json.h"

namespace lockstep {

// A mistake at one place in a request.
class InvalidField : public UsageError {
 public:
  InvalidField(const std::string& message, std::string field) : UsageError(message), field(std::move(field)) {}

  std::string field;  // its path, such as messages[2].role
};

// Checked access to one place in a JSON document, which is a request or a file of settings. Null counts as absent.
// A value of the wrong type, or an absent one read without a fallback, is refused by its path.
class Field {
 public:
  static constexpr size_t kMaxItems = 100'000;

  Field() = default;
  // A request's body, or with `at` one of its parts. The value must outlive the field. Mistakes are InvalidFields.
  explicit Field(const Json& body);
  static Field at(std::string path, const Json& value) { return {nullptr, value, std::move(path)}; }
  // A file's object. Mistakes are Errors that start with `source`. Reading a value makes it known, through any copy
  // of the field, so that the settings which nobody read can be refused afterwards.
  Field(Json values, std::string source);
  static Field read(const std::filesystem::path& path);

  explicit operator bool() const { return value_ != nullptr; }
  Field operator[](std::string_view key) const;
  bool has(std::string_view key) const { return static_cast<bool>((*this)[key]); }
  bool is_null(std::string_view key) const;  // present, but null
  // This field if it is present, else `other`.
  Field otherwise(const Field& other) const { return *this ? *this : other; }
  // The one of several names for a setting that is given. Two that differ are refused, unless one is -1 for "not set".
  static Field one_of_aliases(const std::vector<Field>& aliases);
  Field first_of(std::initializer_list<std::string_view> aliases) const;

  bool is_string() const;
  bool is_array() const;
  bool is_object() const;
  // Present, and neither false, zero nor empty.
  bool is_set() const;
  bool starts_with_number() const;
  // `values` is a JSON list.
  bool is_among(std::string_view values) const;

  const std::string& string() const;
  std::string string_or(std::string_view fallback) const { return *this ? string() : std::string(fallback); }
  std::string one_of(std::initializer_list<std::string_view> allowed) const;
  bool boolean_or(bool fallback) const;
  float number_or(float fallback) const;
  // These two stay below 1e30, which leaves room for arithmetic in FP32.
  double real(std::optional<double> fallback = {}) const;
  double positive(std::optional<double> fallback = {}) const;
  int integer_or(int fallback) const;
  int64_t integer_or(int64_t fallback, int64_t lowest, int64_t highest = std::numeric_limits<int64_t>::max()) const;
  // From 1 to `limit`, even if it is the fallback.
  int count(int limit, std::optional<int> fallback = {}) const;
  int count_or_zero(int limit) const { return integer_or(0) == 0 ? 0 : count(limit); }
  // From 0 up. It saturates, since any larger count means the same.
  int count_or(int fallback) const;
  // The same, with -1 for the largest.
  int limit_or(int fallback) const;
  // Any signed or unsigned 64-bit integer.
  uint64_t bits() const;
  std::vector<TokenId> token_ids(int vocabulary) const;

  // These four are empty for an absent field. The first two read a single value as a list of one.
  std::vector<int> integers() const;
  std::vector<std::string> strings() const;
  std::vector<Field> items(size_t most = kMaxItems) const;
  std::vector<std::pair<std::string, Field>> members(size_t most = kMaxItems) const;

  const Json& object() const;
  // Unchecked, and null for an absent field. It does not make the value known.
  const Json& json() const;
  std::string dump() const { return dump_json(json()); }
  const std::string& path() const { return path_; }

  // The next five are for files.
  const std::string& source() const;
  // For a setting of which one value alone is supported, given as JSON.
  void expect(std::string_view supported) const;
  // For keys that cannot change a result; `*` is a wildcard. An object that was looked into is still checked.
  void ignore(std::initializer_list<const char*> patterns) const;
  bool is_known() const;
  // Names the first key that was neither read nor ignored. An empty list or object sets nothing, and passes.
  void refuse_unknown_keys() const;

  // `problem` continues a sentence that starts with the field's path. For a whole file it is the sentence.
  [[noreturn]] void refuse(std::string_view problem) const;
  template <class First, class... Rest>
  [[noreturn]] void refuse(fmt::format_string<const First&, const Rest&...> problem, const First& first,
                           const Rest&... rest) const {
    refuse(fmt::format(problem, first, rest...));
  }

 private:
  struct Document;

  Field(std::shared_ptr<Document> document, const Json& value, std::string path);
  const Json& take() const;
  const Json& look_inside() const;
  void require(bool matches, std::string_view expected) const;

  std::shared_ptr<Document> document_;  // null in a request, which tracks nothing
  const Json* value_ = nullptr;
  std::string path_;
};

}  // namespace lockstep
