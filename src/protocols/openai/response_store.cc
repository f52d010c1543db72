#include "protocols/openai/response_store.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

size_t size_of(const StoredResponse& stored) {
  constexpr size_t kBookkeepingBytes = 512;
  return kBookkeepingBytes + stored.input.size() + stored.response.size();
}

}  // namespace

void ResponseStore::add(int tenant, StoredResponse response) {
  const size_t size = size_of(response);
  if (size > limit_) return;
  const std::lock_guard lock(mutex_);
  Shelf& shelf = shelves_[tenant];
  Entry entry = shelf.entries.emplace_back(std::make_shared<const StoredResponse>(std::move(response)));
  shelf.by_id[entry->id] = std::prev(shelf.entries.end());
  shelf.bytes += size;
  bytes_ += size;
  // A conversation is of no use without its start, so earlier turns outlast later ones.
  while (entry) entry = use(shelf, entry->previous_id);
  while (bytes_ > limit_) {
    Shelf& fullest = std::ranges::max_element(shelves_, {}, [](const auto& one) { return one.second.bytes; })->second;
    remove(fullest, fullest.entries.begin());
  }
}

ResponseStore::Entry ResponseStore::use(Shelf& shelf, const std::string& id) {
  const auto found = shelf.by_id.find(id);
  if (found == shelf.by_id.end()) return nullptr;
  shelf.entries.splice(shelf.entries.end(), shelf.entries, found->second);
  return *found->second;
}

void ResponseStore::remove(Shelf& shelf, std::list<Entry>::iterator entry) {
  shelf.bytes -= size_of(**entry);
  bytes_ -= size_of(**entry);
  shelf.by_id.erase((*entry)->id);
  shelf.entries.erase(entry);
}

ResponseStore::Entry ResponseStore::find(int tenant, const std::string& id) {
  const std::lock_guard lock(mutex_);
  return use(shelves_[tenant], id);
}

bool ResponseStore::erase(int tenant, const std::string& id) {
  const std::lock_guard lock(mutex_);
  Shelf& shelf = shelves_[tenant];
  const auto found = shelf.by_id.find(id);
  if (found == shelf.by_id.end()) return false;
  remove(shelf, found->second);
  return true;
}

}  // namespace lockstep
