#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

namespace lockstep {

// Progress on stderr: a bar on a terminal, a line every few seconds elsewhere, and nothing for work that ends at
// once. Any thread may advance it.
class ProgressBar {
 public:
  enum class Unit : uint8_t { kItems, kBytes };

  // `done` is work left by an earlier run, which does not count towards the rate.
  ProgressBar(std::string_view label, uint64_t total, Unit unit = Unit::kItems, uint64_t done = 0);
  ~ProgressBar();

  void advance(uint64_t amount = 1);

 private:
  using Clock = std::chrono::steady_clock;

  std::string figures() const;
  void draw() const;

  const std::string label_;
  const uint64_t total_;
  const Unit unit_;
  const uint64_t done_at_start_;
  const bool on_terminal_;
  const Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  uint64_t done_;
  Clock::time_point last_drawn_ = start_;
};

}  // namespace lockstep
