#include "server/access.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/sha256.h"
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

std::optional<int> find_key(const HttpRequest& request, const std::vector<ApiKey>& keys) {
  std::optional<int> found;
  for (const std::string_view offered : {request.header("x-api-key"), bearer_token(request.header("authorization"))}) {
    for (int index = 0; index < std::ssize(keys); ++index) {
      if (equal_in_constant_time(offered, keys[index].secret)) found = index;
    }
  }
  return found;
}

void check_spelling(const std::vector<ApiKey>& keys) {
  for (const ApiKey& key : keys) {
    const auto visible = [](char letter) { return letter > ' ' && letter <= '~'; };
    if (key.secret.empty() || !std::all_of(key.secret.begin(), key.secret.end(), visible)) {
      fail<UsageError>("an API key must be one or more visible ASCII characters, without spaces");
    }
  }
}

}  // namespace

std::vector<ApiKey> parse_api_keys(std::string_view text, std::string_view source, int default_rate) {
  std::vector<ApiKey> keys;
  int number = 0;
  for (std::string_view line : split(text, '\n')) {
    ++number;
    line = trim(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
    if (line.empty() || line.starts_with('#')) continue;
    const size_t gap = std::min(line.find_first_of(" \t"), line.size());
    ApiKey& key = keys.emplace_back(ApiKey{std::string(line.substr(0, gap)), default_rate});
    const std::string_view rate = trim(line.substr(gap));
    if (rate.empty()) continue;
    const std::optional<int> limit = whole_number(rate);
    if (!limit) fail("{}, line {}: a key may be followed only by a number of sequences per minute", source, number);
    key.sequences_per_minute = *limit;
  }
  if (keys.empty()) fail("{} holds no API key", source);
  return keys;
}

KeyRing::KeyRing(std::vector<ApiKey> keys, std::vector<ApiKey> admin_keys)
    : keys_(std::move(keys)), admin_keys_(std::move(admin_keys)) {
  check_spelling(keys_);
  check_spelling(admin_keys_);
  for (const ApiKey& key : admin_keys_) {
    if (std::ranges::count(keys_, key.secret, &ApiKey::secret) > 0) {
      fail<UsageError>("an admin key must differ from every API key");
    }
  }
  if (!keys_.empty()) keys_.insert(keys_.end(), admin_keys_.begin(), admin_keys_.end());
  allowances_.resize(keys_.size());
}

std::optional<int> KeyRing::identify(const HttpRequest& request) const {
  return keys_.empty() ? 0 : find_key(request, keys_);
}

std::string KeyRing::lasting_id(int key) const { return keys_.empty() ? "" : sha256_hex(keys_[key].secret); }

bool KeyRing::is_admin(const HttpRequest& request) const {
  return admin_keys_.empty() ? keys_.empty() : find_key(request, admin_keys_).has_value();
}

int KeyRing::charge(int key, int sequences, int counted, Clock::time_point now) {
  if (rate(key) == 0) return 0;
  const double capacity = rate(key);
  const double per_second = capacity / 60;
  const std::lock_guard lock(mutex_);
  Allowance& allowance = allowances_[key];
  now = std::max(now, allowance.at);
  const double elapsed = std::chrono::duration<double>(now - allowance.at).count();
  allowance = {std::max(0.0, allowance.spent - counted - elapsed * per_second), now};
  const double excess = allowance.spent + sequences - capacity;
  if (excess > 0) return static_cast<int>(std::ceil(excess / per_second));
  allowance.spent += sequences;
  return 0;
}

bool is_own_origin(std::string_view origin, std::string_view host) {
  const std::string authority = to_lower(host);
  return origin == "http://" + authority || origin == "https://" + authority;
}

std::string host_name(std::string_view host) {
  const size_t before_port = host.find_last_not_of("0123456789");
  if (before_port != std::string_view::npos && host[before_port] == ':') host = host.substr(0, before_port);
  if (host.ends_with('.')) host.remove_suffix(1);
  return to_lower(host);
}

bool is_local_name(std::string_view name) {
  // An empty name counts as an address: browsers always send a name, and HAProxy's health checks send none.
  const bool address =
      name.find_first_not_of("0123456789.") == std::string_view::npos || (name.starts_with('[') && name.ends_with(']'));
  // Containers reach their host by the two .internal names, which no web site can register.
  return address || name == "localhost" || name.ends_with(".localhost") || name == "host.docker.internal" ||
         name == "host.containers.internal";
}

}  // namespace lockstep
