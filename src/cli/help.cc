#include "cli/help.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr size_t kWidth = 100;

std::string table_row(const std::string& term, const std::string& meaning, size_t indent) {
  std::string text;
  std::string line = "  " + term;
  const auto break_line = [&] {
    text += line + "\n";
    line.clear();
  };
  if (line.size() + 2 > indent) break_line();
  for (const std::string_view word : split(meaning, ' ')) {
    if (line.size() > indent && line.size() + 1 + word.size() > kWidth) break_line();
    line.resize(std::max(line.size() + 1, indent), ' ');
    line += word;
  }
  return text + line + "\n";
}

std::string flag_row(const Flag& flag) {
  std::string term = flag.names;
  if (const size_t comma = term.find(','); comma != std::string::npos) term.insert(comma + 1, " ");
  if (!flag.is_positional() && !flag.value_name.empty()) term += " " + flag.value_name;
  std::string meaning = flag.help;
  if (!flag.choices.empty()) meaning += fmt::format(" [{}]", join(flag.choices, ", "));
  if (!flag.default_text.empty()) meaning += fmt::format(" (default: {})", flag.default_text);
  return table_row(term, meaning, 28);
}

std::string usage_line(const CommandEntry& entry, const Flags& flags) {
  std::string usage = "Usage: lockstep " + entry.name;
  for (const Flag& flag : flags.all()) {
    if (flag.is_positional()) {
      usage += flag.is_required ? " " + flag.names : " [" + flag.names + "]";
    } else if (flag.is_required) {
      usage += " " + flag.long_name() + " " + flag.value_name;
    }
  }
  return usage + " [options]\n";
}

}  // namespace

void declare_flags(Command& command, Flags& flags) {
  command.declare(flags);
  flags.heading();
  const auto silence = [](const std::string& /*text*/) { set_log_level(LogLevel::kWarning); };
  flags.custom("-q,--quiet", "", silence, "Show only warnings and errors on stderr");
}

std::string program_help() {
  std::string text =
      "Lockstep runs language models, with the same bits whatever else it is serving.\n\n"
      "Usage: lockstep COMMAND [options]\n\nCommands:\n";
  for (const CommandEntry& entry : registered_commands()) text += table_row(entry.name, entry.summary, 14);
  return text +
         "\nExamples:\n"
         "  lockstep run hf:HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"\n"
         "  lockstep serve model.gguf\n\n"
         "`lockstep COMMAND --help` lists a command's options, and `lockstep --version` names this build.\n";
}

std::string command_help(const CommandEntry& entry, const Flags& flags) {
  const auto heading_of = [](const Flag& flag) { return flag.is_positional() ? "Arguments" : flag.heading; };
  std::vector<std::string> headings = {"Arguments", "Options"};
  for (const Flag& flag : flags.all()) {
    if (std::count(headings.begin(), headings.end(), flag.heading) == 0) headings.push_back(flag.heading);
  }
  std::string text = entry.summary + "\n\n" + usage_line(entry, flags);
  for (const std::string& heading : headings) {
    std::string rows;
    for (const Flag& flag : flags.all()) rows += heading_of(flag) == heading ? flag_row(flag) : "";
    if (!rows.empty()) text += fmt::format("\n{}:\n{}", heading, rows);
  }
  return text + "\nExamples:\n  " + join(entry.examples, "\n  ") + "\n";
}

}  // namespace lockstep
