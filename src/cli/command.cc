#include "cli/command.h"

#include <unistd.h>

#include <csignal>

#include "base/log.h"

namespace lockstep {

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
