#include "server/access.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace lockstep {
namespace {

// The time taken depends on the length of `offered` alone. `secret` is not empty.
bool equal_in_constant_time(std::string_view offered, std::string_view secret) {
  volatile size_t difference = offered.size() ^ secret.size();
  for (size_t i = 0; i < offered.size(); ++i) {
    difference = difference | static_cast<unsigned char>(offered[i] ^ secret[i % secret.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  return to_lower(authorization.substr(0, kScheme.size())) == kScheme ? trim(authorization.substr(kScheme.size())) : "";
}

}  // namespace

std::vector<ApiKey> parse_api_keys(std::string_view text, std::string_view source, int default_requests_per_minute) {
  std::vector<ApiKey> keys;
  int number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++number;
    line = trim(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
    if (line.empty() || line.starts_with('#')) continue;
    const size_t gap = std::min(line.find_first_of(" \t"), line.size());
    ApiKey& key = keys.emplace_back(ApiKey{std::string(line.substr(0, gap)), default_requests_per_minute});
    const std::string_view rate = trim(line.substr(gap));
    if (rate.empty()) continue;
    const auto [end, error] = std::from_chars(rate.begin(), rate.end(), key.requests_per_minute);
    if (error != std::errc() || end != rate.end() || key.requests_per_minute < 0) {
      fail("{}, line {}: a key may be followed only by a number of requests per minute", source, number);
    }
  }
  if (keys.empty()) fail("{} holds no API key", source);
  return keys;
}

KeyRing::KeyRing(std::vector<ApiKey> keys) : keys_(std::move(keys)), allowances_(keys_.size()) {
  for (const ApiKey& key : keys_) {
    const auto visible = [](char letter) { return letter > ' ' && letter <= '~'; };
    if (key.secret.empty() || !std::all_of(key.secret.begin(), key.secret.end(), visible)) {
      fail<UsageError>("an API key must be one or more visible ASCII characters, without spaces");
    }
  }
}

std::optional<int> KeyRing::identify(const HttpRequest& request) const {
  if (keys_.empty()) return 0;
  std::optional<int> found;
  for (const std::string_view offered : {request.header("x-api-key"), bearer_token(request.header("authorization"))}) {
    for (int index = 0; index < std::ssize(keys_); ++index) {
      if (equal_in_constant_time(offered, keys_[index].secret)) found = index;
    }
  }
  return found;
}

int KeyRing::take_turn(int key, Clock::time_point now) {
  if (keys_.empty() || keys_[key].requests_per_minute == 0) return 0;
  const double capacity = keys_[key].requests_per_minute;
  const double per_second = capacity / 60;
  const std::lock_guard lock(mutex_);
  Allowance& allowance = allowances_[key];
  now = std::max(now, allowance.at);
  const double elapsed = std::chrono::duration<double>(now - allowance.at).count();
  allowance = {std::max(0.0, allowance.spent - elapsed * per_second), now};
  const double excess = allowance.spent + 1 - capacity;
  if (excess > 0) return static_cast<int>(std::ceil(excess / per_second));
  allowance.spent += 1;
  return 0;
}

bool is_own_origin(std::string_view origin, std::string_view host, bool local_names_only) {
  const std::string authority = to_lower(host);
  if (origin != "http://" + authority && origin != "https://" + authority) return false;
  if (!local_names_only) return true;
  const std::string name = authority.substr(0, authority.find(':'));
  const bool numeric = name.find_first_not_of("0123456789.") == std::string::npos;
  return name == "localhost" || name.ends_with(".localhost") || numeric || authority.starts_with("[::1]");
}

}  // namespace lockstep
