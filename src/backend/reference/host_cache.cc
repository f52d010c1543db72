#include "backend/reference/host_cache.h"

#include <utility>

namespace lockstep::reference {
namespace {

int64_t page_values(const AttentionShape& layer) { return int64_t{kPageTokens} * 2 * layer.kv_heads * layer.head_size; }

void check_index(const char* what, int index, int64_t count) {
  if (index < 0 || index >= count) fail("there is no {} {} in a cache of {}", what, index, count);
}

}  // namespace

HostCache::HostCache(CacheShape shape, const CacheCapacity& capacity)
    : shape_(std::move(shape)),
      capacity_(capacity),
      pages_(capacity.pages + capacity.host_pages),
      slots_(capacity.slots + capacity.host_slots) {}

int64_t HostCache::page_bytes(const CacheShape& shape) {
  int64_t values = 0;
  for (const AttentionShape& layer : shape.attention_layers) values += page_values(layer);
  return values * int64_t{sizeof(float)};
}

int64_t HostCache::slot_bytes(const CacheShape& shape) {
  int64_t values = 0;
  for (const DeltaShape& layer : shape.delta_layers) {
    values += int64_t{layer.output_width()} * layer.head_size + int64_t{kConvTaps - 1} * layer.conv_width() +
              int64_t{kMaxTentative} * layer.projected_width();
  }
  return values * int64_t{sizeof(float)};
}

void HostCache::copy_page(int from, int to) {
  for (const int index : {from, to}) check_index("page", index, std::ssize(pages_));
  pages_[to] = pages_[from];
}

void HostCache::copy_slot(int from, int to) {
  for (const int index : {from, to}) check_index("slot", index, std::ssize(slots_));
  slots_[to] = slots_[from];
}

Floats HostCache::page(int index, int layer) {
  check_index("page", index, capacity_.pages);
  pages_[index].resize(shape_.attention_layers.size());
  pages_[index][layer].resize(page_values(shape_.attention_layers[layer]));
  return pages_[index][layer];
}

DeltaState& HostCache::state(int slot, int layer) {
  check_index("slot", slot, capacity_.slots);
  slots_[slot].resize(shape_.delta_layers.size());
  return slots_[slot][layer];
}

}  // namespace lockstep::reference
