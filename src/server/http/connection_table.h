#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/tenant_usage.h"

namespace lockstep::net {

using Clock = std::chrono::steady_clock;

class Closable {
 public:
  virtual ~Closable() = default;
  virtual void close_if_idle() = 0;
  // Closes it unless a response is under way, and then calls `done`.
  virtual void evict(std::function<void()> done) = 0;
};

// The open connections. Admitted ones may make any request; the others can only probe, or be told that the server is
// full. Some sockets are never admitted, so a new connection can always displace a silent one.
class ConnectionTable {
  struct Silent {
    std::weak_ptr<Closable> connection;
    Clock::time_point since;
  };

 public:
  // One connection's record.
  class Entry {
    friend class ConnectionTable;
    std::optional<int> tenant_;  // set once it is admitted
    std::optional<std::list<Silent>::iterator> silent_;
  };

  explicit ConnectionTable(int most_admitted) : most_admitted_(most_admitted) {}

  // Admits it if there is room.
  void open(Entry& entry, int tenant);
  // Counts it for `tenant`, admitting it if need be. False if that tenant's share has no room.
  bool admit(Entry& entry, int tenant);
  // A connection is silent while the server waits for its client. Each call restarts that wait.
  void set_silent(Entry& entry, std::weak_ptr<Closable> connection);
  void clear_silent(Entry& entry);
  void close(Entry& entry);

  int admission_limit() const { return capacity().admitted; }
  int size() const;
  bool is_full() const { return size() >= capacity().sockets; }
  // Null if every silent one is so new that its request may be on the way.
  std::shared_ptr<Closable> longest_silent() const;
  std::vector<std::weak_ptr<Closable>> all_silent() const;
  void wait_until_empty(std::chrono::milliseconds limit);

 private:
  struct Capacity {
    int admitted;
    int admitted_with_shares;  // counting those that tenants below their share get beyond `admitted`
    int sockets;
  };
  Capacity capacity() const;

  const int most_admitted_;
  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  int size_ = 0;
  TenantUsage admitted_;
  std::list<Silent> silent_;  // the longest first
};

}  // namespace lockstep::net
