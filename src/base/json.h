#pragma once

// Files that look inside a Json also include <nlohmann/json.hpp>, which is slow to compile.
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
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

// Never throws: bytes that are not UTF-8 become U+FFFD. A negative indent gives one line.
std::string dump_json(const Json& value, int indent = -1);

}  // namespace lockstep
