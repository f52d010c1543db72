#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// These two know ASCII only.
std::string to_lower(std::string_view text);
std::string_view trim(std::string_view text);

// Keeps empty parts.
std::vector<std::string_view> split(std::string_view text, char separator);

// Whether `word` is among `words`.
bool is_listed(std::string_view word, std::string_view words, char separator = ' ');

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// A percent sign that starts no escape stays.
std::string percent_decode(std::string_view text);

// The number, if `text` is decimal digits and nothing else.
std::optional<int> whole_number(std::string_view text);

std::string join(std::span<const std::string> parts, std::string_view separator);

// " (did you mean X?)" if one of `known` is a near miss for `typed`, and "" otherwise.
std::string did_you_mean(std::string_view typed, std::span<const std::string> known);

}  // namespace lockstep
