#pragma once

#include <vector>

#include "backend/cpu/runtime/cache.h"

namespace lockstep::cpu {

// Where one attention layer's keys and values lie during a step. With a window they lie in the slot's ring of pages,
// unless the step would overwrite what it still reads: then its own go to spare pages first, and to the ring
// afterwards.
class KvPages {
 public:
  static int64_t scratch_bytes(const AttentionShape& shape, KvType type, int64_t step_rows);

  // Writes nothing to the cache.
  void plan(const Step& step, const CpuCache& cache, int layer);

  // page(first_page(sequence) + p / kPageTokens) holds position p, if the step reads it.
  int64_t first_page(size_t sequence) const { return first_pages_[sequence]; }
  uint8_t* page(int64_t index) const { return pages_[index]; }

  // For each row, the page that takes its key and value before attention.
  const std::vector<uint8_t*>& early_targets() const { return early_targets_; }
  // The same after attention, with null for a row that needs none. It is empty if no row does.
  const std::vector<uint8_t*>& late_targets() const { return late_targets_; }

 private:
  void plan_rings(const Step& step, const CpuCache& cache, int layer);

  std::vector<int64_t> first_pages_;
  std::vector<uint8_t*> pages_;
  std::vector<uint8_t*> early_targets_;
  std::vector<uint8_t*> late_targets_;
  Scratch spare_pages_;
};

}  // namespace lockstep::cpu
