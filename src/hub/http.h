#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/settings.h"

namespace lockstep {

// The network failed or the server is busy, so another attempt may work.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message, std::optional<int> seconds = std::nullopt)
      : Error(message), seconds_to_wait(seconds) {}

  std::optional<int> seconds_to_wait;  // if the server said how long
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // names in lower case

  std::string header(const std::string& name) const;
  // ": " and the hub's own words for a failure, or "".
  std::string explanation() const;
  bool is_success() const { return status / 100 == 2; }
};

using BodySink = std::function<void(const HttpResponse&, std::string_view bytes)>;

struct HttpGet {
  std::string url;
  std::string range;                                          // "FIRST-LAST" or "FIRST-"; empty asks for everything
  std::stop_token stop;                                       // breaks the transfer off
  std::function<void(const std::string& url)> check_address;  // may throw before it, or a redirect, is followed
};

// Scheme, host and port. Messages show no more of an address, since the rest may hold a signature.
std::string origin_of(const std::string& url);

// Follows redirects. `sink` sees only a successful response's body. A failure that may pass is a TransientError.
// The token goes to the endpoint's own scheme, host and port and nowhere else.
HttpResponse http_get(const HubSettings& settings, HttpGet request, const BodySink& sink);

// Calls `attempt` until it ends without a TransientError, `retries` repeats in a row have left `progress` where it
// was, or `stop` is requested. The pauses are huggingface_hub's: 1, 2, 4 and then 8 s, unless the server names one.
void with_retries(int retries, const std::function<void()>& attempt, const std::function<uint64_t()>& progress,
                  const std::stop_token& stop = {});

// Percent-encodes all but letters, digits and the characters in `keep`.
std::string url_encode(std::string_view text, std::string_view keep = "-_.~");

}  // namespace lockstep
