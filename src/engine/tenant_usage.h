#pragma once

#include <cstdint>
#include <map>

#include "base/integers.h"

namespace lockstep {

// How much of one limited resource each tenant holds.
class TenantUsage {
 public:
  void add(int tenant, int64_t amount) {
    total_ += amount;
    if ((held_[tenant] += amount) == 0) held_.erase(tenant);
  }

  // Anyone may fill the limit. Once it is full, a tenant still gets an equal share of it, since what the others hold
  // cannot be taken back.
  bool allows(int tenant, int64_t amount, int64_t limit) const {
    if (total_ + amount <= limit) return true;
    const auto found = held_.find(tenant);
    const bool is_new = found == held_.end();
    const int64_t tenants = std::ssize(held_) + (is_new ? 1 : 0);
    return (is_new ? 0 : found->second) + amount <= ceil_div(limit, tenants);
  }

  int64_t total() const { return total_; }

 private:
  std::map<int, int64_t> held_;
  int64_t total_ = 0;
};

}  // namespace lockstep
