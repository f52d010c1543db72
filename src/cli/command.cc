#include "cli/command.h"

#include <algorithm>

namespace lockstep {
namespace {

std::vector<CommandEntry>& entries() {
  static std::vector<CommandEntry> all;
  return all;
}

}  // namespace

const std::vector<CommandEntry>& registered_commands() { return entries(); }

void register_command(CommandEntry entry) {
  const auto comes_later = [&](const CommandEntry& other) { return other.name > entry.name; };
  const auto place = std::find_if(entries().begin(), entries().end(), comes_later);
  entries().insert(place, std::move(entry));
}

}  // namespace lockstep
