#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "engine/sequence.h"

namespace lockstep {

// Gives a sequence that is being admitted its turn: some work, during which a tenant that began to wait later cannot
// preempt it. The more it must compute again, the longer the turn, so that taking turns always makes progress.
void begin_turn(Sequence& sequence, uint64_t waiting_since);

// Divides `rows` equally, and what one needs less than its share among the others.
std::vector<int> divide_fairly(int rows, const std::vector<int64_t>& demands);

// What each tenant holds of the batch, and whose sequence is preempted when there is too little. Within a tenant that
// is always the youngest. Valid until a sequence starts or stops.
class FairShares {
 public:
  // `tenants` counts those that wait too.
  FairShares(const std::vector<SequencePtr>& running, int places, int pages, int tenants);

  // A waiting sequence that does not fit.
  struct Claim {
    int tenant = 0;
    uint64_t waiting_since = 0;
    bool lacks_place = false;
    int pages = 0;  // that it needs; 0 if enough are free
  };
  // The next sequence to give way to the claim. Null if it must wait, so that nothing is preempted in vain.
  //  - A tenant that runs nothing may displace any sequence but another tenant's oldest during its turn.
  //  - Any other may grow to an equal share. The others keep their own share and their oldest sequence.
  SequencePtr victim_for(const Claim& claim) const;
  // The next to give way when a running sequence needs another page.
  SequencePtr victim_for_growth() const;

 private:
  enum Resource : uint8_t { kPlaces, kPages };
  using Amounts = std::array<double, 2>;
  struct Holder {
    SequencePtr oldest;
    SequencePtr youngest;
    Amounts held{};
  };

  double equal_share(Resource resource) const { return capacity_[resource] / tenants_; }
  double kept_from(const Claim& claim, const Holder& holder, Resource resource) const;
  bool can_obtain(const Claim& claim, Resource resource, double amount) const;

  std::map<int, Holder> holders_;
  Amounts capacity_;
  int tenants_;
};

}  // namespace lockstep
