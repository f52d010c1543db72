#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <utility>

#include "base/cancelled.h"

namespace lockstep::grammar {

class OverBudget : public UsageError {
 public:
  using UsageError::UsageError;
};

// Bounds the time and the memory of one compilation. It counts work and reads no clock, so that what is accepted does
// not depend on the machine or its load. A unit stands for at most about 30 ns and 8 bytes.
class Budget {
 public:
  static constexpr int64_t kLimit = 24'000'000;

  explicit Budget(std::stop_token stop = {}) : stop_(std::move(stop)) {}

  void spend(size_t units) {
    spent_ += static_cast<int64_t>(units);
    throw_if_stopped(stop_);
    if (spent_ > kLimit) throw OverBudget("it is too large or too complex to compile");
  }

  int64_t spent() const { return spent_; }

  // A second budget, for work that may fail without failing the rest.
  Budget& spare() {
    if (!spare_) spare_ = std::make_unique<Budget>(stop_);
    return *spare_;
  }
  int64_t spent_in_all() const { return spent_ + (spare_ ? spare_->spent() : 0); }

 private:
  std::stop_token stop_;
  int64_t spent_ = 0;
  std::unique_ptr<Budget> spare_;
};

}  // namespace lockstep::grammar
