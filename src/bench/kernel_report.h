#pragma once

#include <string>
#include <vector>

#include "bench/kernel_timer.h"

namespace lockstep {

// Kernel times beside the read ceiling, as a table and as JSON.
class KernelReport {
 public:
  KernelReport(BackendInfo backend, double read_ceiling) : backend_(std::move(backend)), ceiling_(read_ceiling) {}

  std::string heading() const;
  // Returns their lines of the table.
  std::string add(const std::vector<KernelTime>& times);
  std::string json() const;

 private:
  BackendInfo backend_;
  double ceiling_;
  std::vector<KernelTime> times_;
};

}  // namespace lockstep
