#pragma once

#include <vector>

#include "backend/cpu/attention/rope.h"
#include "backend/cpu/mla/indexer.h"
#include "backend/cpu/runtime/cache.h"

namespace lockstep::cpu {

// GQA over the pools that an indexer chooses. A token's chosen keys and values are gathered into pages, a KV split at a
// time, for the kernels of dense attention. Splits are counted along its list, and merged first to last.
class IndexedAttention {
 public:
  explicit IndexedAttention(Processor processor)
      : processor_(processor), indexer_(processor), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(const CacheShape& shape, int64_t step_rows, int threads);

  void run(const Step& step, const FloatRows& projected, const IndexedWeights& weights, const CpuCache& cache,
           const FloatRows& out);

 private:
  class Layer;
  struct ThreadMemory {
    Scratch codes;
    Scratch floats;
    Scratch ranges;
    Scratch pages;
  };

  void list_tokens(const Step& step, const CpuCache& cache, int layer);

  Processor processor_;
  Indexer indexer_;
  RopeTable rope_;
  RopeTable pool_rope_;
  std::vector<uint8_t*> pages_;
  std::vector<LatentToken> tokens_;
  std::vector<RopePosition> positions_;
  Scratch index_queries_;
  std::vector<ThreadMemory> scratch_;
};

}  // namespace lockstep::cpu
