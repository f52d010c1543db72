#pragma once

#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <string_view>

#include "hub/settings.h"

namespace lockstep {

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
  std::string range;     // "FIRST-LAST" or "FIRST-"; empty asks for everything
  std::stop_token stop;  // breaks the transfer off
};

// Follows redirects. `sink` sees only a successful response's body. A failure that may pass is a TransientError.
// The token goes to the endpoint's own scheme, host and port and nowhere else.
HttpResponse http_get(const HubSettings& settings, HttpGet request, const BodySink& sink);

// Percent-encodes all but letters, digits and the characters in `keep`.
std::string url_encode(std::string_view text, std::string_view keep = "-_.~");

}  // namespace lockstep
