#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace lockstep {

// A failure whose message names the cause and is shown to the user as it stands.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The caller asked for something malformed: exit code 2 on the command line, status 400 over HTTP.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class Kind = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace lockstep
