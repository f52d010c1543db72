#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cli/flags.h"

namespace lockstep {

// A command is one file in this folder that defines a Command and a RegisterCommand; completion.cc ends with an
// example.
class Command {
 public:
  virtual ~Command() = default;
  // Its own, then those that every command takes.
  Flags flags();
  // Returns the exit code. A UsageError exits with 2 and any other exception with 1, after its message is shown.
  virtual int run() = 0;

 private:
  // Binds flags to members. A member's initial value is its default.
  virtual void declare(Flags& flags) = 0;
};

struct CommandEntry {
  std::string summary;
  std::vector<std::string> examples;  // whole command lines
  std::unique_ptr<Command> command;
};

std::map<std::string, CommandEntry>& commands();  // by name

template <class Type>
struct RegisterCommand {
  RegisterCommand(const char* name, const char* summary, std::initializer_list<const char*> examples) {
    commands()[name] = {summary, {examples.begin(), examples.end()}, std::make_unique<Type>()};
  }
};

// A signal handler that ends the program as the default action would, even as PID 1, which has no default actions.
[[noreturn]] void end_by_signal(int signal);

}  // namespace lockstep
