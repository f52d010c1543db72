#include "model/adapters/adapter.h"

#include <algorithm>
#include <utility>

#include "base/hasher.h"

namespace lockstep {

Adapter::Adapter(std::map<TensorKey, Update> all) : updates(std::move(all)) {
  Hasher hasher;
  for (const auto& [key, update] : updates) {
    rank = std::max(rank, update.rank);
    hasher.add(key.name, key.layer, update.rank, update.scale);
    hasher.add_bytes(update.a.data(), update.a.size() * sizeof(float));
    hasher.add_bytes(update.b.data(), update.b.size() * sizeof(float));
  }
  hash = hasher.value();
}

}  // namespace lockstep
