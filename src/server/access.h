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
  int sequences_per_minute = 0;  // 0 sets no limit
};

// One key per line, optionally followed by its sequences per minute. Blank lines and # comments are skipped.
std::vector<ApiKey> parse_api_keys(std::string_view text, std::string_view source, int default_rate);

// Who may call, and how often. Any thread may ask.
class KeyRing {
 public:
  using Clock = std::chrono::steady_clock;

  // Beside `keys`, an admin key also counts as one more of them.
  explicit KeyRing(std::vector<ApiKey> keys, std::vector<ApiKey> admin_keys = {});

  bool empty() const { return keys_.empty(); }
  // Whether the request may use the admin routes. With no key of either kind, any may.
  bool is_admin(const HttpRequest& request) const;
  // The index of the request's key, 0 if there are no keys, or nothing if it has no valid one.
  std::optional<int> identify(const HttpRequest& request) const;
  // The same for one key whatever its index, and no help in finding the key.
  std::string lasting_id(int key) const;
  // Sequences per minute; 0 sets no limit.
  int rate(int key) const { return keys_.empty() ? 0 : keys_[key].sequences_per_minute; }
  // Charges a request's sequences, of which `counted` were charged earlier. Returns 0, or, if the key has too few
  // left, refunds `counted` and returns the seconds to wait.
  int charge(int key, int sequences, int counted, Clock::time_point now);

 private:
  // A token bucket that holds a minute's sequences.
  struct Allowance {
    double spent = 0;
    Clock::time_point at;
  };

  std::vector<ApiKey> keys_;
  std::vector<ApiKey> admin_keys_;
  std::mutex mutex_;
  std::vector<Allowance> allowances_;
};

// Whether a browser's request comes from the server's own page.
bool is_own_origin(std::string_view origin, std::string_view host);

// A Host header's name, in lower case and without its port.
std::string host_name(std::string_view host);
// Whether no web site could be behind the name. Any site can point a name of its own at 127.0.0.1 (DNS rebinding).
bool is_local_name(std::string_view name);

}  // namespace lockstep
