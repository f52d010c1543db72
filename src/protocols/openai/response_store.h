#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace lockstep {

struct StoredResponse {
  std::string id;
  std::string previous_id;  // empty at the start of a conversation
  std::string input;        // the request's own, as JSON
  std::string response;     // as JSON
};

// What the Responses API remembers, in memory. A tenant finds only its own. When it is full, the tenant that holds the
// most loses its least recently used. Any thread may call it.
class ResponseStore {
 public:
  using Entry = std::shared_ptr<const StoredResponse>;

  explicit ResponseStore(size_t limit) : limit_(limit) {}

  void add(int tenant, StoredResponse response);
  // Null if there is none.
  Entry find(int tenant, const std::string& id);
  bool erase(int tenant, const std::string& id);

 private:
  struct Shelf {
    std::list<Entry> entries;  // the least recently used first
    std::map<std::string, std::list<Entry>::iterator> by_id;
    size_t bytes = 0;
  };

  static Entry use(Shelf& shelf, const std::string& id);
  void remove(Shelf& shelf, std::list<Entry>::iterator entry);

  const size_t limit_;
  std::mutex mutex_;
  std::map<int, Shelf> shelves_;
  size_t bytes_ = 0;
};

}  // namespace lockstep
