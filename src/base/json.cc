#include "base/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace lockstep {
namespace {

// The library's own builder searches an ordered object at every insertion: minutes for one vocabulary.
class TreeBuilder {
 public:
  TreeBuilder(std::string_view text, std::string_view source, int max_nesting)
      : text_(text), source_(source), max_nesting_(max_nesting) {}

  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& value) { return add(std::move(value)); }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() { return close(std::move(open_.back().values)); }

  bool end_object() {
    auto& [keys, values] = open_.back();
    Json::object_t object;
    object.reserve(keys.size());
    std::unordered_map<std::string_view, size_t> places;
    for (size_t i = 0; i < keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(keys[i], object.size());
      if (is_new) object.emplace_back(keys[i], nullptr);
      object.data()[place->second].second = std::move(values[i]);  // the last of a repeated key wins
    }
    return close(std::move(object));
  }

  bool parse_error(size_t bytes_read, const std::string& /*token*/, const Json::exception& error) {
    refuse(std::max<size_t>(bytes_read, 1) - 1, cause(error.what()));
  }

  [[noreturn]] void refuse(size_t offset, std::string_view cause) const {
    const std::string_view before = text_.substr(0, offset);
    const size_t line = std::count(before.begin(), before.end(), '\n') + 1;
    const size_t column = before.size() - (before.rfind('\n') + 1) + 1;
    fail("{}: invalid JSON at line {}, column {}: {}", source_, line, column, cause);
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  // Drops the library's error code and its echo of the input, which may be long or private.
  static std::string_view cause(std::string_view message) {
    message = message.substr(0, message.find("; last read"));
    const size_t dash = message.find(" - ");
    return message.substr(dash == std::string_view::npos ? message.find("] ") + 2 : dash + 3, 120);
  }

  bool open() {
    if (std::ssize(open_) >= max_nesting_) fail("{}: JSON is nested more than {} levels deep", source_, max_nesting_);
    open_.emplace_back();
    return true;
  }

  bool close(Json container) {
    open_.pop_back();
    return add(std::move(container));
  }

  bool add(Json value) {
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  std::string_view text_;
  std::string_view source_;
  int max_nesting_;
  std::vector<Container> open_;
  Json root_;
};

Json parse_or_null(std::string_view text) {
  try {
    return parse_json(text, "");
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source, int max_nesting) {
  TreeBuilder builder(text, source, max_nesting);
  Json::sax_parse(text.begin(), text.end(), &builder);
  // The library takes a NUL for the end of the text, and never looks at the rest.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) builder.refuse(nul, "unexpected NUL byte");
  return builder.take();
}

Json read_json_file(const std::filesystem::path& path) {
  const std::string text = read_text_file(path);
  refuse_lfs_pointer(path, text);
  return parse_json(text, path.string());
}

const Json& json_member(const Json& object, std::string_view key) {
  static const Json kAbsent;
  if (!object.is_object()) return kAbsent;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (name == key) return value;
  }
  return kAbsent;
}

std::optional<std::string> compact_json_object(std::string_view text) {
  const Json value = parse_or_null(text);
  return value.is_object() ? std::optional(dump_json(value)) : std::nullopt;
}

std::optional<std::string> string_member(std::string_view text, std::string_view name) {
  const Json member = json_member(parse_or_null(text), name);
  return member.is_string() ? std::optional(member.get<std::string>()) : std::nullopt;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
