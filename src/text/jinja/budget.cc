#include "text/jinja/budget.h"

#include <limits>

namespace lockstep::jinja {
namespace {

constexpr int kMaxNesting = 500;
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2;

struct Account {
  Limits limits{kUnlimited, kUnlimited};
  int64_t steps = 0;
  int64_t bytes = 0;
  int depth = 0;
};

thread_local Account account;

}  // namespace

Budget::Budget(const Limits& limits) { account = {limits}; }
Budget::~Budget() { account = {}; }

void spend(size_t steps) {
  account.steps += static_cast<int64_t>(steps);
  if (account.steps > account.limits.steps) {
    fail<LimitError>("the template needs more than {} steps of work", account.limits.steps);
  }
}

void check_room(size_t bytes) {
  if (bytes > static_cast<size_t>(account.limits.bytes - account.bytes)) {
    fail<LimitError>("the template needs more than {} MiB of memory", account.limits.bytes >> 20U);
  }
}

Charge::~Charge() { account.bytes -= bytes_; }

void Charge::add(size_t bytes) {
  check_room(bytes);
  spend_on_bytes(bytes);
  bytes_ += static_cast<int64_t>(bytes);
  account.bytes += static_cast<int64_t>(bytes);
}

Nesting::Nesting() {
  if (account.depth == kMaxNesting) fail<LimitError>("the template nests more than {} levels deep", kMaxNesting);
  spend(1);
  ++account.depth;
}

Nesting::~Nesting() { --account.depth; }

}  // namespace lockstep::jinja
