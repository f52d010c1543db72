#include "cli/flags.h"

#include <charconv>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"
#include "base/units.h"

namespace lockstep {

Flag& Flag::required() {
  is_required = true;
  return *this;
}

Flag& Flag::may_be_empty() {
  takes_empty = true;
  return *this;
}

Flag& Flag::range(double low, double high) {
  lowest = low;
  highest = high;
  return *this;
}

Flag& Flag::one_of(std::vector<std::string> names) {
  choices = std::move(names);
  return value("NAME");
}

Flag& Flag::value(std::string name) {
  value_name = std::move(name);
  return *this;
}

void Flag::assign(const std::string& text) const {
  try {
    if (text.empty() && !takes_empty) fail<UsageError>("the value is empty");
    if (choices.empty() || !checks_choices) return store(*this, text);
    for (const std::string& choice : choices) {
      if (to_lower(choice) == to_lower(text)) return store(*this, choice);
    }
    fail<UsageError>("'{}' is not one of {}{}", text, join(choices, ", "), did_you_mean(text, choices));
  } catch (const UsageError& error) {
    fail<UsageError>("{}: {}", long_name(), error.what());
  }
}

template <class Number>
Number parse_flag_number(const Flag& flag, const std::string& text) {
  Number number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error == std::errc::result_out_of_range) fail<UsageError>("{} is out of range", text);
  const auto value = static_cast<double>(number);
  if (error != std::errc() || stop != end || !std::isfinite(value)) {
    fail<UsageError>("'{}' is not a {}number{}", text, std::is_integral_v<Number> ? "whole " : "",
                     std::is_unsigned_v<Number> ? " of 0 or more" : "");
  }
  if (value < flag.lowest) fail<UsageError>("{} is below the least value, {}", text, flag.lowest);
  if (value > flag.highest) fail<UsageError>("{} is above the greatest value, {}", text, flag.highest);
  return number;
}

template int parse_flag_number(const Flag&, const std::string&);
template int64_t parse_flag_number(const Flag&, const std::string&);
template uint32_t parse_flag_number(const Flag&, const std::string&);
template uint64_t parse_flag_number(const Flag&, const std::string&);
template float parse_flag_number(const Flag&, const std::string&);
template double parse_flag_number(const Flag&, const std::string&);

std::string default_number_text(double value) {
  return value == 0 ? "" : value == std::floor(value) ? fmt::format("{:.0f}", value) : fmt::format("{:g}", value);
}

Flag& Flags::toggle(std::string names, bool& target, std::string help, bool when_given) {
  const auto store = [&target, when_given](const std::string& /*text*/) { target = when_given; };
  return custom(std::move(names), "", store, std::move(help));
}

Flag& Flags::bytes(std::string names, int64_t& target, std::string help) {
  const auto store = [&target](const std::string& text) { target = static_cast<int64_t>(parse_bytes(text)); };
  Flag& flag = custom(std::move(names), "SIZE", store, std::move(help));
  if (target > 0) flag.default_text = format_bytes(target);
  return flag;
}

Flag& Flags::custom(std::string names, std::string value_name, std::function<void(const std::string&)> store,
                    std::string help) {
  Flag& flag = add(std::move(names), std::move(help));
  flag.store = [store = std::move(store)](const Flag& /*self*/, const std::string& text) { store(text); };
  return flag.value(std::move(value_name));
}

Flag& Flags::add(std::string names, std::string help) {
  return flags_.emplace_back(Flag{.names = std::move(names), .help = std::move(help), .heading = heading_});
}

std::vector<std::string> Flags::list_items(const std::string& text) {
  std::string_view list = trim(text);
  // A JSON array, as `tokenize` prints it, reads as a list too.
  if (list.starts_with('[') && list.ends_with(']')) list = list.substr(1, list.size() - 2);
  std::vector<std::string> items;
  for (const std::string_view item : split(list, ',')) items.emplace_back(trim(item));
  return items;
}

}  // namespace lockstep
