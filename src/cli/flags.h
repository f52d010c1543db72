#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

// One flag or positional argument: what the parser, --help and shell completion are all made from.
struct Flag {
  Flag& required();
  // Otherwise an empty value is refused: as a rule it is an unset shell variable.
  Flag& may_be_empty();
  // For numbers. Both ends are allowed.
  Flag& range(double low, double high = std::numeric_limits<double>::infinity());
  Flag& one_of(std::vector<std::string> names);
  // What --help calls the value. FILE also makes the shell complete paths.
  Flag& value(std::string name);

  bool is_positional() const { return !names.starts_with('-'); }
  std::string long_name() const { return names.substr(names.rfind(',') + 1); }
  // Checks `text` and stores it in the bound variable, or throws a UsageError that names the flag.
  void assign(const std::string& text) const;

  std::string names;  // "MODEL", "--raw" or "-n,--max-tokens"
  std::string help;
  std::string heading;
  std::string value_name;  // empty for a toggle
  std::string default_text;
  std::vector<std::string> choices;
  bool is_required = false;
  bool is_repeatable = false;
  bool checks_choices = true;  // false leaves that to `store`, which may take more than they list
  bool takes_empty = false;
  double lowest = -std::numeric_limits<double>::infinity();
  double highest = std::numeric_limits<double>::infinity();
  std::function<void(const Flag&, const std::string&)> store;
};

// Reads a number within the flag's range: int, int64_t, uint32_t, uint64_t, float or double.
template <class Number>
Number parse_flag_number(const Flag& flag, const std::string& text);
// Empty for zero, which mostly stands for "automatic".
std::string default_number_text(double value);

// The flags of one command. A bound variable must live as long as the command.
class Flags {
 public:
  // `target` is a string, a number, or an optional or vector of either. A vector's flag may be repeated, and numbers
  // may also be separated by commas. A name without a dash is a positional argument.
  template <class Target>
  Flag& option(std::string names, Target& target, std::string help) {
    Flag& flag = add(std::move(names), std::move(help));
    describe(flag, target);
    flag.store = [&target](const Flag& self, const std::string& text) { read(self, text, target); };
    return flag;
  }

  // Takes no value, and sets `target` to `when_given`.
  Flag& toggle(std::string names, bool& target, std::string help, bool when_given = true);

  // A size such as 12GB or 512MiB.
  Flag& bytes(std::string names, int64_t& target, std::string help);

  template <class Value>
  Flag& choice(std::string names, Value& target, std::vector<std::pair<std::string, Value>> values, std::string help) {
    Flag& flag = add(std::move(names), std::move(help));
    flag.value_name = "NAME";
    for (const auto& [name, value] : values) {
      flag.choices.push_back(name);
      if (value == target) flag.default_text = name;
    }
    flag.store = [&target, values = std::move(values)](const Flag& /*self*/, const std::string& text) {
      for (const auto& [name, value] : values) {
        if (name == text) target = value;
      }
    };
    return flag;
  }

  // Calls `store` for each use of the flag. A UsageError from it is shown after the flag's name.
  Flag& custom(std::string names, std::string value_name, std::function<void(const std::string&)> store,
               std::string help);

  // The flags declared next are listed under this heading.
  void heading(std::string title = "Options") { heading_ = std::move(title); }

  const std::deque<Flag>& all() const { return flags_; }

 private:
  Flag& add(std::string names, std::string help);
  static std::vector<std::string> list_items(const std::string& text);

  template <class Target>
  static void describe(Flag& flag, const Target& target) {
    if constexpr (std::is_same_v<Target, std::string>) {
      flag.value_name = "TEXT";
      flag.default_text = target;
    } else if constexpr (std::is_arithmetic_v<Target>) {
      flag.value_name = std::is_integral_v<Target> ? "N" : "X";
      flag.default_text = default_number_text(static_cast<double>(target));
    } else {
      describe(flag, typename Target::value_type{});
      flag.is_repeatable = std::is_same_v<Target, std::vector<typename Target::value_type>>;
    }
  }

  static void read(const Flag& /*flag*/, const std::string& text, std::string& target) { target = text; }

  template <class Number>
  static void read(const Flag& flag, const std::string& text, Number& target) {
    target = parse_flag_number<Number>(flag, text);
  }

  template <class Item>
  static void read(const Flag& flag, const std::string& text, std::optional<Item>& target) {
    read(flag, text, target.emplace());
  }

  template <class Item>
  static void read(const Flag& flag, const std::string& text, std::vector<Item>& target) {
    for (const std::string& item : std::is_arithmetic_v<Item> ? list_items(text) : std::vector{text}) {
      read(flag, item, target.emplace_back());
    }
  }

  std::deque<Flag> flags_;
  std::string heading_ = "Options";
};

}  // namespace lockstep
