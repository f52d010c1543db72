// The C interface's way to wait for many jobs in an event loop.
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>

#include "library/c_interface.h"

namespace lockstep {

class ReadyTags {
 public:
  ReadyTags() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "cannot open a watcher");
  }
  ReadyTags(const ReadyTags&) = delete;
  ReadyTags& operator=(const ReadyTags&) = delete;
  ~ReadyTags() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

  void add(uint64_t tag) {
    const std::lock_guard lock(mutex_);
    if (tags_.empty()) eventfd_write(descriptor_, 1);
    tags_.push_back(tag);
  }

  size_t take(uint64_t* out, size_t capacity) {
    const std::lock_guard lock(mutex_);
    const auto count = static_cast<ptrdiff_t>(std::min(capacity, tags_.size()));
    std::copy_n(tags_.begin(), count, out);
    tags_.erase(tags_.begin(), tags_.begin() + count);
    eventfd_t unused = 0;
    if (tags_.empty()) eventfd_read(descriptor_, &unused);
    return count;
  }

 private:
  const int descriptor_;
  std::mutex mutex_;
  std::deque<uint64_t> tags_;
};

}  // namespace lockstep

struct lockstep_watcher {
  std::shared_ptr<lockstep::ReadyTags> ready = std::make_shared<lockstep::ReadyTags>();
};

lockstep_status lockstep_watcher_open(lockstep_watcher** watcher, int* descriptor) {
  return lockstep::guarded({watcher, descriptor}, [&] {
    *watcher = nullptr;
    *watcher = new lockstep_watcher;
    *descriptor = (*watcher)->ready->descriptor();
    return LOCKSTEP_OK;
  });
}

void lockstep_watcher_close(lockstep_watcher* watcher) { delete watcher; }

lockstep_status lockstep_watch(lockstep_watcher* watcher, lockstep_job* job, int whole, uint64_t tag) {
  return lockstep::guarded({watcher, job}, [&] {
    auto wake = [weak = std::weak_ptr(watcher->ready), tag] {
      if (const auto ready = weak.lock()) ready->add(tag);
    };
    whole != 0 ? job->job.notify_result(std::move(wake)) : job->job.notify_next(std::move(wake));
    return LOCKSTEP_OK;
  });
}

size_t lockstep_take_ready(lockstep_watcher* watcher, uint64_t* tags, size_t capacity) {
  return watcher->ready->take(tags, capacity);
}
