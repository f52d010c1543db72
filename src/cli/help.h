#pragma once

#include <string>

#include "cli/command.h"

namespace lockstep {

// A command's own flags, then those that every command takes.
void declare_flags(Command& command, Flags& flags);

std::string program_help();
std::string command_help(const CommandEntry& entry, const Flags& flags);

}  // namespace lockstep
