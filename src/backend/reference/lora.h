#pragma once

#include <span>
#include <vector>

#include "backend/reference/arithmetic.h"

namespace lockstep::reference {

class HostAdapters final : public Adapters {
 public:
  explicit HostAdapters(const AdapterShape& shape);

  void refill(int slot, std::span<const LowRankUpdate> updates);
  // Adds to each row of `out` the updates of its sequence's adapter.
  void apply(const Step& step, const Table& in, Table& out) const;

 private:
  struct Update {
    int first_output = 0;
    float scale = 1;
    Table a;
    Table b;
  };

  std::vector<std::vector<Update>> slots_;  // slot 0 stays empty
};

}  // namespace lockstep::reference
