#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "engine/statistics.h"

namespace lockstep {

// Durations in seconds. Any thread may add to it, without a lock.
class Histogram {
 public:
  void observe(double seconds, int64_t times = 1);
  void write(std::string& out, std::string_view name, std::string_view help) const;

 private:
  static constexpr std::array kBounds{0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05,  0.1,
                                      0.25,  0.5,   1.0,   2.5,   5.0,    10.0, 30.0,  60.0,  300.0, 1800.0};
  std::array<std::atomic<int64_t>, kBounds.size() + 1> counts_{};
  std::atomic<double> sum_ = 0;
};

class Metrics {
 public:
  // What is read at the moment of a scrape.
  struct Gauges {
    bool ready = false;
    int connections = 0;
    EngineStatistics engine;
  };

  // `route` must be one of a fixed set, never a client's text.
  void count_request(std::string_view route, int status);
  // In Prometheus's text format.
  std::string render(const Gauges& gauges) const;

  Histogram first_token;
  Histogram per_token;
  Histogram request_duration;

 private:
  mutable std::mutex mutex_;
  std::map<std::pair<std::string, int>, int64_t> requests_;
};

}  // namespace lockstep
