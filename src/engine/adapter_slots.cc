#include "engine/adapter_slots.h"

#include <algorithm>
#include <utility>

#include "model/adapters/adapter.h"
#include "model/executor.h"

namespace lockstep {

AdapterSlots::AdapterSlots(Executor& executor) : executor_(executor), slots_(executor.facts().adapters) {}

AdapterSlots::Slot* AdapterSlots::slot_with(const Adapter& adapter) {
  const auto found = std::ranges::find(slots_, std::optional(adapter.hash), &Slot::hash);
  return found == slots_.end() ? nullptr : &*found;
}

AdapterSlots::Slot& AdapterSlots::least_needed() {
  return *std::ranges::min_element(slots_, {},
                                   [](const Slot& slot) { return std::pair(slot.holders, slot.last_used); });
}

AdapterSlots::Room AdapterSlots::find(const Adapter& adapter, uint64_t arrival, uint64_t now) {
  if (const Slot* slot = slot_with(adapter)) {
    return closed_ && closed_->slot == slot && arrival > closed_->since ? Room::kNone : Room::kLoaded;
  }
  const Slot& slot = least_needed();
  if (slot.holders == 0) return Room::kAfterLoading;
  if (!closed_) closed_ = {&slot, now};
  return Room::kNone;
}

int AdapterSlots::hold(const Adapter& adapter, uint64_t now) {
  Slot* slot = slot_with(adapter);
  const bool is_loaded = slot != nullptr;
  if (!is_loaded) slot = &least_needed();
  const int number = static_cast<int>(slot - slots_.data()) + 1;
  if (!is_loaded) {
    slot->hash.reset();
    executor_.load_adapter(number, adapter);
    slot->hash = adapter.hash;
    ++loads_;
  }
  ++slot->holders;
  slot->last_used = now;
  return number;
}

void AdapterSlots::release(int slot, uint64_t now) {
  Slot& released = slots_[slot - 1];
  released.last_used = now;
  if (--released.holders == 0) closed_.reset();
}

void AdapterSlots::forget() {
  std::ranges::fill(slots_, Slot{});
  closed_.reset();
}

int AdapterSlots::held_slots() const {
  return static_cast<int>(std::ranges::count_if(slots_, [](const Slot& slot) { return slot.holders > 0; }));
}

int AdapterSlots::holders() const {
  int holders = 0;
  for (const Slot& slot : slots_) holders += slot.holders;
  return holders;
}

}  // namespace lockstep
