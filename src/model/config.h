#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace lockstep {

// Checked access to a JSON object of settings. Null counts as absent, and every Error names the file and the key.
// Reading a value makes its key known, to copies and children too, so that the rest can be refused afterwards.
class Config {
 public:
  Config(Json values, std::string source);
  static Config read(const std::filesystem::path& path);

  const Json& json() const { return *values_; }
  const std::string& source() const { return source_; }
  bool has(std::string_view key) const { return find(key) != nullptr; }
  bool is_null(std::string_view key) const;  // present, but null
  std::vector<std::string> keys() const;
  // For a setting with several names, which must agree: the first that is present, or else the first.
  std::string_view first_of(std::initializer_list<std::string_view> keys) const;

  // From 1 to `limit`.
  int count(std::string_view key, int limit, std::optional<int> fallback = {}) const;
  int count_or_zero(std::string_view key, int limit) const { return integer(key, 0) == 0 ? 0 : count(key, limit); }
  int integer(std::string_view key, int fallback) const;
  double real(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  bool flag(std::string_view key, bool fallback) const;
  std::string text(std::string_view key, const std::optional<std::string>& fallback = {}) const;
  // A single value is a list of one, and an absent key an empty list.
  std::vector<int> integers(std::string_view key) const;
  std::vector<std::vector<int>> integer_lists(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;
  // Empty when absent.
  Config child(std::string_view key) const;

  // For keys that cannot change a result; `*` is a wildcard. The keys of a child that was asked for still count.
  void ignore(std::initializer_list<const char*> patterns) const;
  // For a setting of which one value alone is supported, given as JSON.
  void expect(std::string_view key, std::string_view json) const;
  bool is_known(std::string_view key) const;
  // Names the first key that was neither read nor ignored. An empty list or object sets nothing, and passes.
  void refuse_unknown_keys() const;

  // The same model cut to its first layers.
  Config first_layers(int layers) const;

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) const {
    fail("{}: {}", source_, fmt::format(message, std::forward<Args>(args)...));
  }

 private:
  struct Document;

  Config(const Config& parent, std::string_view key, const Json& values);
  const Json* find(std::string_view key) const;
  const Json& require(std::string_view key) const;
  int to_integer(std::string_view key, const Json& value) const;
  [[noreturn]] void refuse_value(std::string_view key, std::string_view expected) const;

  std::shared_ptr<Document> document_;
  const Json* values_;  // within the document
  std::string source_;
  std::string path_;  // the keys that lead here, each followed by a dot
};

}  // namespace lockstep
