#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/message.h"

namespace lockstep {

struct ApiKey {
  std::string secret;
  int requests_per_minute = 0;  // 0 sets no limit
};

// One key per line, optionally followed by its requests per minute. Blank lines and # comments are skipped.
std::vector<ApiKey> parse_api_keys(std::string_view text, std::string_view source, int default_requests_per_minute);

// Who may call, and how often. Any thread may ask.
class KeyRing {
 public:
  using Clock = std::chrono::steady_clock;

  explicit KeyRing(std::vector<ApiKey> keys);

  bool empty() const { return keys_.empty(); }
  // The index of the request's key, 0 if there are no keys, or nothing if it has no valid one.
  std::optional<int> identify(const HttpRequest& request) const;
  // Counts one request. Returns 0, or the seconds to wait if the key has none left.
  int take_turn(int key, Clock::time_point now);

 private:
  // A token bucket that holds a minute's requests.
  struct Allowance {
    double spent = 0;
    Clock::time_point at;
  };

  std::vector<ApiKey> keys_;
  std::mutex mutex_;
  std::vector<Allowance> allowances_;
};

// Whether a browser's request comes from the server's own page. With `local_names_only` that page must also have been
// loaded by a loopback name, since any site can point its own name at 127.0.0.1.
bool is_own_origin(std::string_view origin, std::string_view host, bool local_names_only);

}  // namespace lockstep
