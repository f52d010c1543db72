#include <atomic>
#include <csignal>
#include <thread>

#include "base/files.h"
#include "base/log.h"
#include "server/server.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kPoll{50};
constexpr std::chrono::seconds kTimeToReportFailure{2};

std::atomic<int> stop_signals = 0;

void count_stop_signals() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) { ++stop_signals; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  sigaction(SIGINT, &action, nullptr);
}

void finish_requests(Server& server, std::chrono::seconds limit) {
  server.begin_drain();
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!server.wait_until_drained(kPoll)) {
    if (stop_signals > 1 || std::chrono::steady_clock::now() >= deadline) break;
  }
  server.stop();
}

}  // namespace

void serve_until_stopped(Server& server, const ServedModel& model, std::chrono::seconds drain) {
  count_stop_signals();
  server.serve(model);
  log_info("serving {} ({}); the chat page and the API are at", model.name, model.fingerprint());
  write_stdout(server.url() + "\n");
  while (stop_signals == 0 && !model.engine.device_failure()) std::this_thread::sleep_for(kPoll);
  if (stop_signals > 0) {
    log_info("finishing the requests in progress, for up to {} s; a second signal ends them now", drain.count());
  }
  // Nobody can resume or wake the model any more.
  model.engine.resume();
  finish_requests(server, stop_signals > 0 && !model.engine.stands_still() ? drain : kTimeToReportFailure);
  if (const std::optional<std::string> failure = model.engine.device_failure()) throw Error(*failure);
}

}  // namespace lockstep
