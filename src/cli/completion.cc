#include <fmt/core.h>

#include "base/files.h"
#include "base/strings.h"
#include "cli/command.h"

namespace lockstep {
namespace {

// Where it offers nothing, `-o default` has the shell complete paths.
std::string bash_script() {
  std::string names;
  std::string cases;
  for (const auto& [name, entry] : commands()) {
    const Flags flags = entry.command->flags();
    std::string options = "--help";
    for (const Flag& flag : flags.all()) {
      if (flag.is_positional()) continue;
      options += " " + flag.long_name();
      if (flag.choices.empty()) continue;
      cases += fmt::format("    '{} {} '*) words='{}' ;;\n", name, flag.long_name(), join(flag.choices, " "));
    }
    cases += fmt::format("    '{} '*' -'*) words='{}' ;;\n", name, options);
    names += name + " ";
  }
  return fmt::format(R"bash(_lockstep() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} words=
  case "${{COMP_WORDS[1]}} ${{COMP_WORDS[COMP_CWORD-1]}} $current" in
{}  esac
  if [ "$COMP_CWORD" = 1 ]; then words='{}--help --version'; fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _lockstep lockstep
)bash",
                     cases, names);
}

std::string fish_quoted(const std::string& text) {
  return "'" + replace_all(replace_all(text, "\\", "\\\\"), "'", "\\'") + "'";
}

std::string fish_script() {
  std::string script;
  for (const auto& [name, entry] : commands()) {
    script +=
        fmt::format("complete -c lockstep -f -n __fish_use_subcommand -a {} -d {}\n", name, fish_quoted(entry.summary));
    const Flags flags = entry.command->flags();
    for (const Flag& flag : flags.all()) {
      if (!flag.long_name().starts_with("--")) continue;
      std::string value = flag.value_name.empty() ? "" : " -r";
      if (!flag.choices.empty()) value = " -x -a " + fish_quoted(join(flag.choices, " "));
      script += fmt::format("complete -c lockstep -n '__fish_seen_subcommand_from {}' -l {}{} -d {}\n", name,
                            flag.long_name().substr(2), value, fish_quoted(flag.help));
    }
  }
  return script;
}

class Completion : public Command {
 public:
  void declare(Flags& flags) override {
    flags.option("SHELL", shell_, "The shell to complete in").one_of({"bash", "zsh", "fish"}).required();
  }

  int run() override {
    if (shell_ == "zsh") write_stdout("autoload -U +X bashcompinit && bashcompinit\n");
    write_stdout(shell_ == "fish" ? fish_script() : bash_script());
    return 0;
  }

 private:
  std::string shell_;
};

const RegisterCommand<Completion> kRegistration("completion", "Print a script for shell completion",
                                                {"source <(lockstep completion bash)",
                                                 "lockstep completion fish | source"});

}  // namespace
}  // namespace lockstep
