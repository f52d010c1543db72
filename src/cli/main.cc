// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/help.h"
#include "cli/signals.h"

namespace lockstep {
namespace {

const CommandEntry& find_command(const std::string& name) {
  std::vector<std::string> names = {"--help", "--version"};
  for (const CommandEntry& entry : registered_commands()) {
    if (entry.name == name) return entry;
    names.push_back(entry.name);
  }
  fail<UsageError>("unknown command '{}'{}; see lockstep --help", name, did_you_mean(name, names));
}

void refuse_leftovers(const std::vector<std::string>& leftovers, const Flags& flags) {
  std::vector<std::string> names = {"--help"};
  for (const Flag& flag : flags.all()) {
    if (!flag.is_positional()) names.push_back(flag.long_name());
  }
  for (const std::string& word : leftovers) {
    if (word == "--") continue;
    if (!word.starts_with('-')) fail<UsageError>("unexpected argument '{}' (quote text that has spaces)", word);
    const std::string name = word.substr(0, word.find('='));
    fail<UsageError>("unknown option {}{}", name, did_you_mean(name, names));
  }
}

// CLI11 would give `--flag=` the next word as its value.
void refuse_bare_equals_signs(const Flags& flags, const std::vector<std::string>& words) {
  const auto end = std::find(words.begin(), words.end(), "--");
  for (const Flag& flag : flags.all()) {
    if (!flag.is_positional() && std::find(words.begin(), end, flag.long_name() + "=") != end) {
      fail<UsageError>("{}: the value is empty", flag.long_name());
    }
  }
}

// Stores each value in its flag's variable. Returns false if the user asked for help instead.
bool parse(const Flags& flags, const std::vector<std::string>& words) {
  refuse_bare_equals_signs(flags, words);
  CLI::App app;
  app.allow_extras();
  std::vector<const CLI::Option*> options;
  for (const Flag& flag : flags.all()) {
    CLI::Option* option =
        flag.value_name.empty() ? app.add_flag(flag.names)->disable_flag_override() : app.add_option(flag.names);
    options.push_back(option->take_all());
  }
  try {
    std::vector<std::string> reversed(words.rbegin(), words.rend());
    app.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    return false;
  } catch (const CLI::ArgumentMismatch& error) {
    const std::string_view message = error.what();
    if (!message.ends_with("missing")) throw UsageError(error.what());
    fail<UsageError>("{} needs a value", message.substr(0, message.find(':')));
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  refuse_leftovers(app.remaining(), flags);
  for (size_t i = 0; i < options.size(); ++i) {
    const Flag& flag = flags.all()[i];
    if (flag.is_required && options[i]->empty()) fail<UsageError>("{} is required", flag.long_name());
    for (const std::string& text : options[i]->results()) flag.assign(text);
  }
  return true;
}

int print(const std::string& text) {
  write_stdout(text);
  return 0;
}

int dispatch(std::vector<std::string> words) {
  if (words.empty()) {
    std::fputs(program_help().c_str(), stderr);
    return 2;
  }
  if (words[0] == "--version") return print("lockstep " LOCKSTEP_VERSION "\n");
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    if (words.size() == 1) return print(program_help());
    words = {words[1], "--help"};
  }
  const CommandEntry& entry = find_command(words[0]);
  Flags flags;
  declare_flags(*entry.command, flags);
  try {
    if (!parse(flags, {words.begin() + 1, words.end()})) return print(command_help(entry, flags));
  } catch (const UsageError& error) {
    fail<UsageError>("{}; see lockstep {} --help", error.what(), entry.name);
  }
  const int exit_code = entry.command->run();
  write_stdout("");  // reports output that a full disk kept in the buffer
  return exit_code;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using lockstep::log_error;
  lockstep::end_on_stop_signals();
  try {
    return lockstep::dispatch({argv + 1, argv + argc});
  } catch (const lockstep::UsageError& error) {
    log_error("{}", error.what());
    return 2;
  } catch (const std::bad_alloc&) {
    log_error("out of memory; a smaller --context or --memory-limit leaves more free");
  } catch (const std::exception& error) {
    log_error("{}", error.what());
  }
  return 1;
}
