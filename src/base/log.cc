#include "base/log.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "base/utf8.h"

namespace lockstep {
namespace {

std::atomic<LogLevel> lowest_level = LogLevel::kInfo;

std::string_view label(LogLevel level) {
  if (level == LogLevel::kInfo) return "";
  if (!wants_colour(STDERR_FILENO)) return level == LogLevel::kError ? "error: " : "warning: ";
  return level == LogLevel::kError ? "\x1b[1;31merror:\x1b[0m " : "\x1b[1;33mwarning:\x1b[0m ";
}

}  // namespace

void set_log_level(LogLevel lowest) { lowest_level = lowest; }

bool is_logged(LogLevel level) { return level >= lowest_level; }

void log_line(LogLevel level, std::string_view message) {
  if (!is_logged(level)) return;
  const std::string_view erase_progress_bar = is_terminal(STDERR_FILENO) ? "\x1b[K" : "";
  const std::string line = fmt::format("{}{}{}\n", erase_progress_bar, label(level), escape_controls(message));
  std::fputs(line.c_str(), stderr);
}

std::string escape_controls(std::string_view text) {
  std::string escaped;
  for (size_t end = 0; end < text.size();) {
    const size_t begin = end;
    const char32_t c = next_code_point(text, end);
    const std::string_view bytes = text.substr(begin, end - begin);
    if (c == '\n') {
      escaped += "\\n";
    } else if (c < 0x20 || (c >= 0x7F && c < 0xA0) || !is_valid_utf8(bytes)) {
      for (const char byte : bytes) escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
    } else {
      escaped += bytes;
    }
  }
  return escaped;
}

bool is_terminal(int descriptor) {
  const char* kind = std::getenv("TERM");
  return isatty(descriptor) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

bool wants_colour(int descriptor) {
  const char* no_colour = std::getenv("NO_COLOR");
  return is_terminal(descriptor) && (no_colour == nullptr || *no_colour == '\0');
}

}  // namespace lockstep
