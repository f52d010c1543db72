#pragma once

#include <vector>

namespace lockstep {

// The unused page or slot numbers of one memory tier. Recently returned numbers go out first, which keeps a
// lazily mapped cache small.
class NumberPool {
 public:
  NumberPool(int first, int count) : capacity_(count) {
    for (int number = first + count - 1; number >= first; --number) free_.push_back(number);
  }

  int capacity() const { return capacity_; }
  int size() const { return static_cast<int>(free_.size()); }
  bool empty() const { return free_.empty(); }
  const std::vector<int>& numbers() const { return free_; }

  int take() {
    const int number = free_.back();
    free_.pop_back();
    return number;
  }
  void give(int number) { free_.push_back(number); }

 private:
  int capacity_;
  std::vector<int> free_;
};

}  // namespace lockstep
