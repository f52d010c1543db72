#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/command.h"

namespace lockstep {
namespace {

std::string program_help() {
  std::string text =
      "Lockstep runs language models, with the same bits whatever else it is serving.\n\n"
      "Usage: lockstep COMMAND [OPTIONS]\n\nCommands:\n";
  for (const auto& [name, entry] : commands()) text += fmt::format("  {:<12}{}\n", name, entry.summary);
  return text +
         "\nExamples:\n"
         "  lockstep run hf:HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"\n"
         "  lockstep serve model.gguf\n\n"
         "`lockstep COMMAND --help` lists a command's options, and `lockstep --version` names this build.\n";
}

const CommandEntry& find_command(const std::string& typed) {
  std::vector<std::string> names = {"--help", "--version"};
  for (const auto& [name, entry] : commands()) {
    if (name == typed) return entry;
    names.push_back(name);
  }
  fail<UsageError>("unknown command '{}'{}; see lockstep --help", typed, did_you_mean(typed, names));
}

int print(const std::string& text) {
  write_stdout(text);
  return 0;
}

// Each command has a parser of its own. As CLI11's subcommands, they would take a prompt of "++" for their end.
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
  const std::string& name = words[0];
  const CommandEntry& entry = find_command(name);
  const Flags flags = entry.command->flags();
  try {
    if (!flags.parse({words.begin() + 1, words.end()})) {
      const std::string help = flags.help(name, entry.summary);
      return print(fmt::format("{}\n\nExamples:\n  {}\n", trim(help), join(entry.examples, "\n  ")));
    }
  } catch (const UsageError& error) {
    fail<UsageError>("{}; see lockstep {} --help", error.what(), name);
  }
  const int exit_code = entry.command->run();
  write_stdout("");  // reports output that a full disk kept in the buffer
  return exit_code;
}

}  // namespace

Flags Command::flags() {
  Flags flags;
  declare(flags);
  flags.heading();
  const auto silence = [](const std::string& /*text*/) { set_log_level(LogLevel::kWarning); };
  flags.custom("-q,--quiet", "", silence, "Show only warnings and errors on stderr");
  return flags;
}

std::map<std::string, CommandEntry>& commands() {
  static std::map<std::string, CommandEntry> all;
  return all;
}

void end_by_signal(int signal) {
  constexpr int kShellSignalBase = 128;
  sigset_t blocked{};
  sigemptyset(&blocked);
  sigaddset(&blocked, signal);
  std::signal(signal, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &blocked, nullptr);
  std::raise(signal);
  _exit(kShellSignalBase + signal);
}

}  // namespace lockstep

int main(int argc, char** argv) {
  using lockstep::log_error;
  for (const int signal : {SIGTERM, SIGINT}) {
    // A signal that the caller ignores, as a shell does for a background job, stays ignored.
    if (std::signal(signal, lockstep::end_by_signal) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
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
