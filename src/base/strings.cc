#include "base/strings.h"

#include <fmt/format.h>
#include <algorithm>
#include <charconv>
#include <cstdint>

namespace lockstep {
namespace {

// Insertions, deletions, substitutions and swaps of neighbours each count once.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::vector<size_t>> cost(from.size() + 1, std::vector<size_t>(to.size() + 1));
  for (size_t i = 0; i <= from.size(); ++i) {
    for (size_t j = 0; j <= to.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      const size_t substituted = cost[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1);
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1, substituted});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

}  // namespace

std::string to_lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (true) {
    parts.push_back(text.substr(0, text.find(separator)));
    if (parts.back().size() == text.size()) return parts;
    text.remove_prefix(parts.back().size() + 1);
  }
}

bool is_listed(std::string_view word, std::string_view words, char separator) {
  return std::ranges::count(split(words, separator), word) > 0;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  for (size_t found = text.find(from); found != std::string_view::npos; found = text.find(from)) {
    out.append(text, 0, found).append(to);
    text.remove_prefix(found + from.size());
  }
  return out.append(text);
}

std::string percent_decode(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    uint8_t byte = 0;
    const bool is_escape = text.size() >= 3 && text[0] == '%' &&
                           std::from_chars(text.data() + 1, text.data() + 3, byte, 16).ptr == text.data() + 3;
    decoded += is_escape ? static_cast<char>(byte) : text[0];
    text.remove_prefix(is_escape ? 3 : 1);
  }
  return decoded;
}

std::optional<int> whole_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < 0) return std::nullopt;
  return number;
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

std::string did_you_mean(std::string_view typed, std::span<const std::string> known) {
  constexpr size_t kLongestName = 64;
  const std::string lower = to_lower(typed.substr(0, kLongestName));
  size_t best_distance = lower.size() / 3 + 2;
  std::string suggestion;
  for (const std::string& candidate : known) {
    const std::string name = to_lower(candidate.substr(0, kLongestName));
    const bool is_abbreviation = lower.size() >= 4 && name.starts_with(lower);
    const size_t distance = is_abbreviation ? 1 : edit_distance(lower, name);
    if (distance >= best_distance) continue;
    best_distance = distance;
    suggestion = " (did you mean " + candidate + "?)";
  }
  return suggestion;
}

}  // namespace lockstep
