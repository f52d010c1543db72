#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

enum class LogLevel : uint8_t { kInfo, kWarning, kError };

// Messages below this level, and progress bars above kInfo, are not shown.
void set_log_level(LogLevel lowest);
bool is_logged(LogLevel level);

// Writes one line to stderr, from any thread. Control characters are escaped, so text cannot forge a line.
void log_line(LogLevel level, std::string_view message);

template <class... Args>
void log_info(fmt::format_string<Args...> message, Args&&... args) {
  log_line(LogLevel::kInfo, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void log_warning(fmt::format_string<Args...> message, Args&&... args) {
  log_line(LogLevel::kWarning, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void log_error(fmt::format_string<Args...> message, Args&&... args) {
  log_line(LogLevel::kError, fmt::format(message, std::forward<Args>(args)...));
}

// Spells out control characters and bytes that are not UTF-8, as in \n and \x1b.
std::string escape_controls(std::string_view text);

// Whether the descriptor is a terminal that understands escape sequences.
bool is_terminal(int descriptor);

// The same, unless NO_COLOR is set.
bool wants_colour(int descriptor);

}  // namespace lockstep
