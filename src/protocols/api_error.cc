#include "protocols/api_error.h"

#include <string_view>

#include "base/field.h"
#include "engine/request.h"
#include "generate/adapters.h"
#include "generate/generation.h"
#include "protocols/json_writer.h"

namespace lockstep {
namespace {

// Clients shorten their history only when they find these very words.
ApiError overflow_error(const ContextOverflow& overflow, Dialect dialect) {
  const bool is_exact = overflow.count == ContextOverflow::Count::kExact;
  if (dialect == Dialect::kAnthropic) {
    return {400,
            fmt::format("prompt is too long: {} tokens > {} maximum{}", overflow.prompt_tokens, overflow.context,
                        is_exact ? "" : ", and more that were not counted"),
            kContextLengthExceeded};
  }
  return {400,
          fmt::format("This model's maximum context length is {} tokens. The prompt has {}{} tokens, which leaves no "
                      "room for a reply.",
                      overflow.context, is_exact ? "" : "at least ", overflow.prompt_tokens),
          kContextLengthExceeded};
}

std::string_view error_type(int status, Dialect dialect) {
  const bool anthropic = dialect == Dialect::kAnthropic;
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 429) return "rate_limit_error";
  if (status == 413 && anthropic) return "request_too_large";
  if (status == 503 && anthropic) return "overloaded_error";
  if (status >= 500) return anthropic ? "api_error" : "server_error";
  return "invalid_request_error";
}

}  // namespace

ApiError to_api_error(const std::exception_ptr& cause, Dialect dialect) {
  try {
    std::rethrow_exception(cause);
  } catch (const ApiError& error) {
    return error;
  } catch (const ContextOverflow& overflow) {
    return overflow_error(overflow, dialect);
  } catch (const EnginePaused& error) {
    return {503, error.what(), "paused"};
  } catch (const EngineBusy& error) {
    return {429, error.what(), "queue_full"};
  } catch (const Cancelled&) {
    return shutting_down();
  } catch (const UnknownModel& error) {
    return {404, error.what(), "model_not_found"};
  } catch (const InvalidField& error) {
    return {400, error.what(), "", error.field};
  } catch (const UsageError& error) {
    return {400, error.what()};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

std::string error_body(const ApiError& error, Dialect dialect) {
  JsonWriter json;
  json.object();
  if (dialect == Dialect::kAnthropic) json.field("type", "error");
  json.object("error").field("type", error_type(error.status, dialect)).field("message", error.what());
  if (dialect == Dialect::kOpenAi) json.text_or_null("param", error.param).text_or_null("code", error.code);
  return json.finish();
}

}  // namespace lockstep
