#include "cli/signals.h"

#include <unistd.h>

#include <csignal>
#include <initializer_list>

namespace lockstep {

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

void end_on_stop_signals() {
  for (const int signal : {SIGTERM, SIGINT}) {
    if (std::signal(signal, end_by_signal) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

}  // namespace lockstep
