#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <utility>

#include "base/error.h"

namespace lockstep {

enum class Dialect : uint8_t { kOpenAi, kAnthropic };

// An error as the APIs define it, with its status. Below 500 the message may quote the request, so it is never logged.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string code = {}, std::string param = {})
      : Error(message), status(status), code(std::move(code)), param(std::move(param)) {}

  int status;
  std::string code;   // OpenAI's, where clients act on it
  std::string param;  // the field at fault
};

inline ApiError shutting_down() { return {503, "the server is shutting down"}; }

inline constexpr const char* kContextLengthExceeded = "context_length_exceeded";

// Words `cause` as clients of `dialect` recognise it.
ApiError to_api_error(const std::exception_ptr& cause, Dialect dialect);

std::string error_body(const ApiError& error, Dialect dialect);

}  // namespace lockstep
