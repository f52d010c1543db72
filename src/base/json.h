#pragma once

// Files that look inside a Json also include <nlohmann/json.hpp>, which is slow to compile.
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// Keys keep their order, because it reaches the prompt.
using Json = nlohmann::ordered_json;

// Copying and printing a Json recurse, so deeper documents are refused.
inline constexpr int kMaxJsonNesting = 128;

// Throws an Error that starts with `source` and gives the line and column. Takes time linear in the text, even for
// objects with many keys; looking a key up afterwards is a linear search, so iterate over large objects.
Json parse_json(std::string_view text, std::string_view source, int max_nesting = kMaxJsonNesting);

Json read_json_file(const std::filesystem::path& path);

// Null if `object` is no object or lacks the key. For JSON of any shape, such as a schema; Field checks types.
const Json& json_member(const Json& object, std::string_view key);

// These two give nothing unless `text` is a JSON object, and the second unless that member is a string.
std::optional<std::string> compact_json_object(std::string_view text);
std::optional<std::string> string_member(std::string_view text, std::string_view name);

// Never throws: bytes that are not UTF-8 become U+FFFD. A negative indent gives one line.
std::string dump_json(const Json& value, int indent = -1);

}  // namespace lockstep
