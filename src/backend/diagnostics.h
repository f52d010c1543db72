#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

class Rows;

// Totals over the profiled calls of one kind of operation.
struct OperationTime {
  std::string name;
  int64_t calls = 0;
  double seconds = 0;
  double bytes = 0;  // that the calls had to move
  double flops = 0;
};

// Totals over the MoE layers that are not all resident. An expert counts once in a step.
struct ExpertTraffic {
  int64_t uses = 0;
  int64_t misses = 0;
  int64_t bytes = 0;
};

// For checks and benchmarks, with no step outstanding. A model needs none of it.
class Diagnostics {
 public:
  virtual ~Diagnostics() = default;

  // Rows of any kind, as row-major FP32. Writing sets `count`.
  virtual void write_rows(std::span<const float> values, Rows& rows) = 0;
  virtual std::vector<float> read_rows(const Rows& rows) = 0;
  // The bytes per second that a sequential read reaches in memory far larger than any cache.
  virtual double measure_read_ceiling() = 0;
  // Times the operations of the steps launched between these two calls.
  virtual void start_profile() {}
  virtual std::vector<OperationTime> finish_profile() { return {}; }
  // How many steps so far were replayed from a recording.
  virtual int64_t replayed_steps() const { return 0; }
  virtual ExpertTraffic expert_traffic() { return {}; }
};

}  // namespace lockstep
