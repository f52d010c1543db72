#include "server/http/roster.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

namespace lockstep::net {
namespace {

constexpr rlim_t kSocketsWithoutSeats = 1024;
constexpr rlim_t kOtherDescriptors = 128;  // for the model's files, downloads and the GPU's driver
constexpr std::chrono::milliseconds kTimeToSpeak{25};

}  // namespace

// Asked each time, since the limit on descriptors can be changed from outside.
Roster::Capacity Roster::capacity() const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t usable = limit.rlim_cur - std::min(kOtherDescriptors, limit.rlim_cur / 2);
  const auto sockets = static_cast<int>(std::min(usable, most_seats_ + kSocketsWithoutSeats));
  return {std::min(most_seats_, sockets - ceil_div(sockets, 8)), sockets - ceil_div(sockets, 16), sockets};
}

void Roster::open(Entry& entry, int tenant) {
  const int most = seats();
  const std::lock_guard lock(mutex_);
  ++connections_;
  if (seated_.total() >= most) return;
  entry.seated_as_ = tenant;
  seated_.add(tenant, 1);
}

bool Roster::seat(Entry& entry, int tenant) {
  const std::lock_guard lock(mutex_);
  if (entry.seated_as_) {
    seated_.add(*entry.seated_as_, -1);
  } else if (const Capacity most = capacity();
             seated_.total() >= most.seats_with_shares || !seated_.allows(tenant, 1, most.seats)) {
    return false;
  }
  entry.seated_as_ = tenant;
  seated_.add(tenant, 1);
  return true;
}

void Roster::set_silent(Entry& entry, std::weak_ptr<Closable> connection) {
  const std::lock_guard lock(mutex_);
  if (entry.silent_) silent_.erase(*entry.silent_);
  entry.silent_ = silent_.insert(silent_.end(), {std::move(connection), Clock::now()});
}

void Roster::clear_silent(Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (entry.silent_) silent_.erase(*entry.silent_);
  entry.silent_.reset();
}

void Roster::close(Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (entry.seated_as_) seated_.add(*entry.seated_as_, -1);
  if (--connections_ == 0) emptied_.notify_all();
}

int Roster::connections() const {
  const std::lock_guard lock(mutex_);
  return connections_;
}

std::shared_ptr<Closable> Roster::longest_silent() const {
  const std::lock_guard lock(mutex_);
  if (silent_.empty() || Clock::now() - silent_.front().since < kTimeToSpeak) return nullptr;
  return silent_.front().connection.lock();
}

std::vector<std::weak_ptr<Closable>> Roster::all_silent() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::weak_ptr<Closable>> all;
  all.reserve(silent_.size());
  for (const Silent& silent : silent_) all.push_back(silent.connection);
  return all;
}

void Roster::wait_until_empty(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  emptied_.wait_for(lock, limit, [this] { return connections_ == 0; });
}

}  // namespace lockstep::net
