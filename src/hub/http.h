#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/error.h"
#include "hub/settings.h"

namespace lockstep {

// The transfer broke off or the server is busy, so another attempt may work.
class TransientError : public Error {
 public:
  using Error::Error;
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // names in lower case

  std::string header(const std::string& name) const;
  bool is_success() const { return status / 100 == 2; }
};

using BodySink = std::function<void(const HttpResponse&, std::string_view bytes)>;

// Asks for the bytes of `url` from `offset` on, following redirects. `sink` sees only a successful response's body.
// The token goes to the endpoint's own scheme, host and port and nowhere else.
HttpResponse http_get(const HubSettings& settings, std::string url, uint64_t offset, const BodySink& sink);

// Calls `attempt` until it ends without a TransientError, or fails three times in a row at the same `progress`.
void with_retries(const std::function<void()>& attempt, const std::function<uint64_t()>& progress);

// Percent-encodes all but letters, digits and the characters in `keep`.
std::string url_encode(std::string_view text, std::string_view keep = "-_.~");

}  // namespace lockstep
