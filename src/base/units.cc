#include "base/units.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {

std::string format_bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  double amount = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; amount >= 1024; amount /= 1024) ++prefix;
  return fmt::format("{:.{}f} {}iB", amount, amount < 10 ? 2 : amount < 100 ? 1 : 0, *prefix);
}

uint64_t parse_bytes(std::string_view text) {
  double amount = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  const std::string unit = to_lower(trim(text.substr(end - text.data())));
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]) + 1;
    const std::string rest = unit.substr(1);
    const bool is_known = power > 0 && (rest.empty() || rest == "b" || rest == "ib");
    amount = is_known ? amount * std::pow(rest == "b" ? 1000 : 1024, power) : -1;
  }
  if (!(amount >= 0 && amount < 0x1p63)) fail<UsageError>("'{}' is not a size such as 512MiB or 12GB", text);
  return static_cast<uint64_t>(amount);
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e12));
  if (whole < 60) return fmt::format("{} s", whole);
  if (whole < 3600) return fmt::format("{} min {} s", whole / 60, whole % 60);
  return fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

}  // namespace lockstep
