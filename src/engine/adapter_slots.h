#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep {

class Executor;
struct Adapter;

// Decides which adapters lie in the executor's slots. A running sequence holds the slot of its adapter, and the one
// that has gone unheld the longest makes room for the next. Adapters with equal content share a slot.
//
// A sequence that finds no slot waits, and others may pass it. So that its turn comes, one slot is then closed to
// sequences that arrive later, and is free once its holders have ended. Times are the scheduler's ticks.
class AdapterSlots {
 public:
  enum class Room : uint8_t { kLoaded, kAfterLoading, kNone };

  explicit AdapterSlots(Executor& executor);

  // For a sequence that arrived at `arrival`.
  Room find(const Adapter& adapter, uint64_t arrival, uint64_t now);
  // There must be room, and no step may be outstanding if that takes loading. Returns the slot.
  int hold(const Adapter& adapter, uint64_t now);
  void release(int slot, uint64_t now);
  // For when no sequence waits any more.
  void reopen() { closed_.reset(); }
  // For when the slots' memory may have changed. None may be held.
  void forget();
  int holders() const;
  int held_slots() const;
  int64_t loads() const { return loads_; }

 private:
  struct Slot {
    std::optional<uint64_t> hash;
    int holders = 0;
    uint64_t last_used = 0;
  };
  struct Closed {
    const Slot* slot = nullptr;
    uint64_t since = 0;
  };

  Slot* slot_with(const Adapter& adapter);
  Slot& least_needed();

  Executor& executor_;
  std::vector<Slot> slots_;
  std::optional<Closed> closed_;
  int64_t loads_ = 0;
};

}  // namespace lockstep
