#include "server/http/connection_table.h"

#include <sys/resource.h>

#include <algorithm>
#include <utility>

namespace lockstep::net {
namespace {

constexpr rlim_t kSpareSockets = 1024;
constexpr rlim_t kOtherDescriptors = 128;  // for the model's files, downloads and the GPU's driver
constexpr std::chrono::milliseconds kTimeToSend{25};

}  // namespace

// Asked each time, since the limit on descriptors can be changed from outside.
ConnectionTable::Capacity ConnectionTable::capacity() const {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t usable = limit.rlim_cur - std::min(kOtherDescriptors, limit.rlim_cur / 2);
  const auto sockets = static_cast<int>(std::min(usable, most_admitted_ + kSpareSockets));
  return {std::min(most_admitted_, sockets - ceil_div(sockets, 8)), sockets - ceil_div(sockets, 16), sockets};
}

void ConnectionTable::open(Entry& entry, int tenant) {
  const int most = admission_limit();
  const std::lock_guard lock(mutex_);
  ++size_;
  if (admitted_.total() >= most) return;
  entry.tenant_ = tenant;
  admitted_.add(tenant, 1);
}

bool ConnectionTable::admit(Entry& entry, int tenant) {
  const std::lock_guard lock(mutex_);
  if (entry.tenant_) {
    admitted_.add(*entry.tenant_, -1);
  } else if (const Capacity most = capacity();
             admitted_.total() >= most.admitted_with_shares || !admitted_.allows(tenant, 1, most.admitted)) {
    return false;
  }
  entry.tenant_ = tenant;
  admitted_.add(tenant, 1);
  return true;
}

void ConnectionTable::set_silent(Entry& entry, std::weak_ptr<Closable> connection) {
  const std::lock_guard lock(mutex_);
  if (entry.silent_) silent_.erase(*entry.silent_);
  entry.silent_ = silent_.insert(silent_.end(), {std::move(connection), Clock::now()});
}

void ConnectionTable::clear_silent(Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (entry.silent_) silent_.erase(*entry.silent_);
  entry.silent_.reset();
}

void ConnectionTable::close(Entry& entry) {
  const std::lock_guard lock(mutex_);
  if (entry.tenant_) admitted_.add(*entry.tenant_, -1);
  if (--size_ == 0) emptied_.notify_all();
}

int ConnectionTable::size() const {
  const std::lock_guard lock(mutex_);
  return size_;
}

std::shared_ptr<Closable> ConnectionTable::longest_silent() const {
  const std::lock_guard lock(mutex_);
  if (silent_.empty() || Clock::now() - silent_.front().since < kTimeToSend) return nullptr;
  return silent_.front().connection.lock();
}

std::vector<std::weak_ptr<Closable>> ConnectionTable::all_silent() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::weak_ptr<Closable>> all;
  all.reserve(silent_.size());
  for (const Silent& silent : silent_) all.push_back(silent.connection);
  return all;
}

void ConnectionTable::wait_until_empty(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  emptied_.wait_for(lock, limit, [this] { return size_ == 0; });
}

}  // namespace lockstep::net
