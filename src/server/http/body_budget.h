#pragma once

#include <cstddef>
#include <mutex>
#include <utility>

#include "engine/tenant_usage.h"

namespace lockstep::net {

// The memory that the bodies of requests in progress may hold, shared among tenants. Any thread may use it.
class BodyBudget {
 public:
  // The bytes that one body holds. Destruction returns them.
  class Lease {
   public:
    Lease(BodyBudget& budget, int tenant) : budget_(budget), tenant_(tenant) {}
    Lease(Lease&& other) noexcept
        : budget_(other.budget_), tenant_(other.tenant_), bytes_(std::exchange(other.bytes_, 0)) {}

    ~Lease() {
      if (bytes_ == 0) return;
      const std::lock_guard lock(budget_.mutex_);
      budget_.usage_.add(tenant_, -bytes_);
    }

    // False if the tenant may not have that many more.
    bool grow(size_t more) {
      const auto bytes = static_cast<int64_t>(more);
      const std::lock_guard lock(budget_.mutex_);
      if (!budget_.usage_.allows(tenant_, bytes, budget_.limit_)) return false;
      budget_.usage_.add(tenant_, bytes);
      bytes_ += bytes;
      return true;
    }

   private:
    BodyBudget& budget_;
    int tenant_;
    int64_t bytes_ = 0;
  };

  explicit BodyBudget(size_t limit) : limit_(static_cast<int64_t>(limit)) {}

 private:
  const int64_t limit_;
  std::mutex mutex_;
  TenantUsage usage_;
};

}  // namespace lockstep::net
