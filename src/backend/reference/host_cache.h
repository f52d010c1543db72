#pragma once

#include <vector>

#include "backend/reference/arithmetic.h"

namespace lockstep::reference {

// One delta layer's memory of one sequence.
struct DeltaState {
  std::vector<float> matrices;   // [value head, key dimension, value dimension]
  std::vector<float> recent;     // the convolution's last kConvTaps - 1 inputs, oldest first
  std::vector<float> tentative;  // projected rows that the two above do not include yet
};

// Pages and slots take memory only once they are used.
class HostCache final : public Cache {
 public:
  HostCache(CacheShape shape, const CacheCapacity& capacity);

  static int64_t page_bytes(const CacheShape& shape);
  static int64_t slot_bytes(const CacheShape& shape);

  void copy_page(int from, int to) override;
  void copy_slot(int from, int to) override;

  const CacheShape& shape() const { return shape_; }
  // [token, keys then values, head, dimension]
  Floats page(int index, int layer);
  DeltaState& state(int slot, int layer);

 private:
  CacheShape shape_;
  CacheCapacity capacity_;
  std::vector<std::vector<std::vector<float>>> pages_;
  std::vector<std::vector<DeltaState>> slots_;
};

}  // namespace lockstep::reference
