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

// The open connections. Those with a seat may make any request; the others are there for probes, and to be told that
// the server is full. Seats never take every socket, so a new connection can always displace a silent one.
class Roster {
  struct Silent {
    std::weak_ptr<Closable> connection;
    Clock::time_point since;
  };

 public:
  // One connection's record.
  class Entry {
    friend class Roster;
    std::optional<int> seated_as_;
    std::optional<std::list<Silent>::iterator> silent_;
  };

  explicit Roster(int most_seats) : most_seats_(most_seats) {}

  // Gives it a seat if one is free.
  void open(Entry& entry, int tenant);
  // Passes its seat to `tenant`, or finds it one within that tenant's share. False if there is none.
  bool seat(Entry& entry, int tenant);
  // Whether the server is waiting for the client. Each call with a connection starts that wait afresh.
  void set_silent(Entry& entry, std::weak_ptr<Closable> connection);
  void clear_silent(Entry& entry);
  void close(Entry& entry);

  int seats() const { return capacity().seats; }
  int connections() const;
  bool is_full() const { return connections() >= capacity().sockets; }
  // Null if none has had the time to send a request.
  std::shared_ptr<Closable> longest_silent() const;
  std::vector<std::weak_ptr<Closable>> all_silent() const;
  void wait_until_empty(std::chrono::milliseconds limit);

 private:
  struct Capacity {
    int seats;
    int seats_with_shares;  // counting those that tenants below their share get beyond `seats`
    int sockets;
  };
  Capacity capacity() const;

  const int most_seats_;
  mutable std::mutex mutex_;
  std::condition_variable emptied_;
  int connections_ = 0;
  TenantUsage seated_;
  std::list<Silent> silent_;  // the longest first
};

}  // namespace lockstep::net
