// The only file that includes CLI11.
#include "cli/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/strings.h"

namespace lockstep {
namespace {

constexpr size_t kHelpIndent = 28;
constexpr size_t kDescriptionWidth = 64;  // from version 2.5 CLI11 wraps longer lines itself, raggedly

// CLI11 indents each line of a description.
std::string description(const Flag& flag) {
  std::string text = flag.help;
  if (!flag.choices.empty()) text += fmt::format(" [{}]", join(flag.choices, ", "));
  if (!flag.shown_default.empty()) text += fmt::format(" (default: {})", flag.shown_default);
  if (flag.is_required && !flag.is_positional()) text += " (required)";
  for (size_t line = 0; text.size() - line > kDescriptionWidth; ++line) {
    line = text.rfind(' ', line + kDescriptionWidth);
    text.at(line) = '\n';
  }
  return text;
}

// Numbers may come as 1,2 or, as `tokenize` prints them, as [1, 2]. CLI11's delimiter would drop an empty item.
std::vector<std::string_view> list_items(std::string_view text) {
  text = trim(text);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  std::vector<std::string_view> items = split(text, ',');
  std::ranges::transform(items, items.begin(), trim);
  return items;
}

void store(const Flag& flag, const std::string& text) try {
  if (const auto& bounds = flag.bounds) {
    const std::string error = CLI::Range(bounds->first, bounds->second)(std::to_string(parse_number<int64_t>(text)));
    if (!error.empty()) throw CLI::ValidationError(error);
  }
  flag.store(text);
} catch (const UsageError& error) {
  throw CLI::ValidationError(error.what());  // to which CLI11 adds the flag's name
}

void add_value_option(CLI::App& app, const Flag& flag) {
  CLI::Option* option = app.add_option(flag.names)->description(description(flag))->group(flag.heading);
  option->take_all()->required(flag.is_required);
  option->type_name("value")->option_text(flag.is_positional() ? " " : flag.value_name);
  // The transform that is added last runs first.
  if (flag.only_choices) option->transform(CLI::IsMember(flag.choices, CLI::ignore_case).description(""));
  if (!flag.takes_empty) {
    option->transform(
        CLI::Validator([](const std::string& text) { return text.empty() ? "the value is empty" : ""; }, ""));
  }
  option->each([&flag](const std::string& text) {
    if (!flag.is_number_list) return store(flag, text);
    for (const std::string_view item : list_items(text)) store(flag, std::string(item));
  });
}

void add_options(CLI::App& app, const std::deque<Flag>& flags) {
  app.set_help_flag("-h,--help", "Show this text")->group("Options");
  for (const Flag& flag : flags) {
    if (flag.value_name.empty()) {
      app.add_flag_callback(
             flag.names, [&flag] { flag.store(""); }, description(flag))
          ->disable_flag_override()
          ->group(flag.heading);
    } else {
      add_value_option(app, flag);
    }
  }
}

std::string hint_about(const std::string& unexpected, const std::deque<Flag>& flags) {
  if (!unexpected.starts_with('-')) return " (quote text that has spaces)";
  std::vector<std::string> names = {"--help"};
  for (const Flag& flag : flags) {
    if (!flag.is_positional()) names.push_back(flag.long_name());
  }
  return did_you_mean(unexpected.substr(0, unexpected.find('=')), names);
}

}  // namespace

Flag& Flag::required() {
  is_required = true;
  return *this;
}

Flag& Flag::may_be_empty() {
  takes_empty = true;
  return *this;
}

Flag& Flag::range(int64_t low, int64_t high) {
  bounds = {low, high};
  return *this;
}

Flag& Flag::one_of(std::vector<std::string> names) {
  choices = std::move(names);
  only_choices = true;
  return value("NAME");
}

Flag& Flag::value(std::string name) {
  value_name = std::move(name);
  return *this;
}

Flag& Flags::toggle(std::string names, bool& target, std::string help, bool when_given) {
  const auto store = [&target, when_given](const std::string& /*text*/) { target = when_given; };
  return custom(std::move(names), "", store, std::move(help));
}

Flag& Flags::custom(std::string names, std::string value_name, std::function<void(const std::string&)> store,
                    std::string help) {
  return flags_.emplace_back(
      Flag{std::move(names), std::move(value_name), std::move(store), std::move(help), heading_});
}

bool Flags::parse(const std::vector<std::string>& words) const {
  // CLI11 would give `--api-key=` the next word as its value.
  const auto options_end = std::ranges::find(words, "--");
  for (const Flag& flag : flags_) {
    if (!flag.is_positional() && std::find(words.begin(), options_end, flag.long_name() + "=") != options_end) {
      fail<UsageError>("{}: the value is empty", flag.long_name());
    }
  }
  CLI::App app;
  add_options(app, flags_);
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return false;
  } catch (const CLI::ExtrasError& error) {
    std::vector<std::string> unexpected = app.remaining();
    std::erase(unexpected, "--");
    throw UsageError(error.what() + (unexpected.empty() ? "" : hint_about(unexpected[0], flags_)));
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  return true;
}

std::string Flags::help(const std::string& command, const std::string& summary) const {
  CLI::App app(summary + "\n", "lockstep " + command);
  app.get_formatter()->column_width(kHelpIndent);
  app.get_formatter()->label("Positionals", "Arguments");
  add_options(app, flags_);
  return app.help();
}

}  // namespace lockstep
