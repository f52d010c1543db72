#pragma once

#include <algorithm>

namespace lockstep {

// Limits the copies to the host tier, which hold up the steps behind them. Under a load that never comes back for
// its prefixes, each copy would only push out one made a moment earlier. So the tier may turn over once in
// kTurnoverSeconds, and faster only while entries are being read back from it.
class OffloadBudget {
 public:
  static constexpr double kTurnoverSeconds = 30;
  // An entry that is read back saves about as much time as this many copies take.
  static constexpr double kCopiesPerLoad = 8;

  explicit OffloadBudget(int capacity) : capacity_(capacity), copies_(capacity) {}

  bool allows() const { return copies_ >= 1; }
  void note_copy() { add(-1); }
  void note_load() { add(kCopiesPerLoad); }
  void pass_time(double seconds) { add(capacity_ * seconds / kTurnoverSeconds); }

 private:
  void add(double copies) { copies_ = std::clamp(copies_ + copies, -capacity_, capacity_); }

  double capacity_;
  double copies_;  // below zero after copies that could not be left out
};

}  // namespace lockstep
