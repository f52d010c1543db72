#include "cli/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "engine/clock.h"

namespace lockstep {
namespace {

// `status` is that of timeout(1).
std::string describe_failure(int status, int time_limit_seconds) {
  constexpr int kTimedOut = 124;
  constexpr int kShellSignalBase = 128;
  const int code = WIFSIGNALED(status) ? kShellSignalBase + WTERMSIG(status) : WEXITSTATUS(status);
  if (code == kTimedOut) return fmt::format("stopped at its limit of {} s", time_limit_seconds);
  if (code > kShellSignalBase) return fmt::format("ended by signal {}", code - kShellSignalBase);
  return code == 0 ? "" : fmt::format("exit status {}", code);
}

}  // namespace

ChildResult run_self(const std::vector<std::string>& arguments, int time_limit_seconds) {
  std::vector<std::string> words = {"timeout", "--foreground", "--kill-after=10", std::to_string(time_limit_seconds),
                                    std::filesystem::read_symlink("/proc/self/exe")};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(words.size() + 1);
  for (size_t index = 0; index < words.size(); ++index) pointers[index] = words[index].data();

  const int output = memfd_create("output", MFD_CLOEXEC);
  posix_spawn_file_actions_t actions{};
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  const double start = steady_seconds();
  pid_t child = 0;
  const int error = posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start timeout, of GNU coreutils: {}", std::strerror(error));
  int status = 0;
  waitpid(child, &status, 0);
  ChildResult result{read_file(fmt::format("/proc/self/fd/{}", output)), describe_failure(status, time_limit_seconds),
                     steady_seconds() - start};
  close(output);
  return result;
}

}  // namespace lockstep
