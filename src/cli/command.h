#pragma once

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
  // Binds flags to members. A member's initial value is its default.
  virtual void declare(Flags& flags) = 0;
  // Returns the exit code. A UsageError exits with 2 and any other exception with 1, after its message is shown.
  virtual int run() = 0;
};

struct CommandEntry {
  std::string name;
  std::string summary;
  std::vector<std::string> examples;  // whole command lines
  std::unique_ptr<Command> command;
};

// In order of name.
const std::vector<CommandEntry>& registered_commands();
void register_command(CommandEntry entry);

template <class Type>
struct RegisterCommand {
  RegisterCommand(const char* name, const char* summary, std::initializer_list<const char*> examples) {
    register_command({name, summary, {examples.begin(), examples.end()}, std::make_unique<Type>()});
  }
};

}  // namespace lockstep
