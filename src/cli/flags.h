// Commands describe their flags here, and flags.cc hands them to CLI11, whose header is too slow to compile in each.
#pragma once

#include <charconv>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace lockstep {

// One flag or positional argument.
struct Flag {
  Flag& required();
  // Otherwise an empty value is refused, because it is usually an unset shell variable.
  Flag& may_be_empty();
  // For whole numbers. Both ends are allowed.
  Flag& range(int64_t low, int64_t high = std::numeric_limits<int>::max());
  Flag& one_of(std::vector<std::string> names);
  // What --help calls the value.
  Flag& value(std::string name);

  bool is_positional() const { return !names.starts_with('-'); }
  std::string long_name() const { return names.substr(names.rfind(',') + 1); }

  std::string names;       // "MODEL", "--raw" or "-n,--max-tokens"
  std::string value_name;  // empty for a toggle
  std::function<void(const std::string&)> store;
  std::string help;
  std::string heading;
  std::string shown_default;
  std::vector<std::string> choices;  // for --help and shell completion
  bool only_choices = false;
  bool is_required = false;
  bool is_number_list = false;
  bool takes_empty = false;
  std::optional<std::pair<int64_t, int64_t>> bounds;
};

// CLI11's own conversion reads 010 as 8, and both -1 and anything too large as the largest seed.
template <class Number>
Number parse_number(const std::string& text) {
  Number number = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc::result_out_of_range) fail<UsageError>("{} is out of range", text);
  if (error != std::errc() || stop != text.data() + text.size()) {
    fail<UsageError>("'{}' is not a {}number{}", text, std::is_integral_v<Number> ? "whole " : "",
                     std::is_unsigned_v<Number> ? " of 0 or more" : "");
  }
  return number;
}

// The flags of one command. A bound variable must live as long as the command.
class Flags {
 public:
  // `target` is a string, a whole number, or an optional or vector of either. A vector's flag may be repeated, and
  // numbers may also be separated by commas. A name without a dash is a positional argument.
  template <class Target>
  Flag& option(std::string names, Target& target, std::string help) {
    const auto store = [&target](const std::string& text) { read(text, target); };
    return describe(custom(std::move(names), "TEXT", store, std::move(help)), target);
  }

  // Takes no value, and sets `target` to `when_given`.
  Flag& toggle(std::string names, bool& target, std::string help, bool when_given = true);

  // Calls `store` for each use of the flag. A UsageError from it is shown after the flag's name.
  Flag& custom(std::string names, std::string value_name, std::function<void(const std::string&)> store,
               std::string help);

  // The flags declared next are listed under this heading.
  void heading(std::string title = "Options") { heading_ = std::move(title); }

  const std::deque<Flag>& all() const { return flags_; }

  // Stores the values in `words`, or throws a UsageError. Returns false if they ask for help.
  bool parse(const std::vector<std::string>& words) const;
  std::string help(const std::string& command, const std::string& summary) const;

 private:
  template <class Target>
  static Flag& describe(Flag& flag, const Target& target) {
    if constexpr (std::is_same_v<Target, std::string>) {
      flag.shown_default = target;
    } else if constexpr (std::is_integral_v<Target>) {
      flag.value_name = 'N';
      if (target != 0) flag.shown_default = std::to_string(target);  // 0 stands for "automatic" or "none"
    } else {
      using Item = typename Target::value_type;
      flag.is_number_list = std::is_integral_v<Item> && std::is_same_v<Target, std::vector<Item>>;
      describe(flag, Item{});
    }
    return flag;
  }

  template <class Target>
  static void read(const std::string& text, Target& target) {
    if constexpr (std::is_same_v<Target, std::string>) {
      target = text;
    } else if constexpr (std::is_integral_v<Target>) {
      target = parse_number<Target>(text);
    } else if constexpr (std::is_same_v<Target, std::optional<typename Target::value_type>>) {
      read(text, target.emplace());
    } else {
      read(text, target.emplace_back());
    }
  }

  std::deque<Flag> flags_;
  std::string heading_ = "Options";
};

}  // namespace lockstep
