#pragma once

#include <vector>

#include "backend/cpu/attention/tiles.h"
#include "backend/cpu/mla/indexer.h"
#include "backend/cpu/runtime/cache.h"

namespace lockstep::cpu {

struct LatentRows {
  FloatRows queries;
  FloatRows absorbed;
  FloatRows keys;
  FloatRows out;
};

// MLA. The list of tokens that a row reads is cut into KV splits, and each is gathered into the
// layout of ordinary keys and values for the same kernels.
class LatentAttention {
 public:
  LatentAttention(Processor processor, TileRunner& runner)
      : processor_(processor), runner_(runner), indexer_(processor), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(const CacheShape& shape, int64_t step_rows, int threads);

  void run(const Step& step, const LatentRows& rows, const LatentWeights& weights, const CpuCache& cache);

 private:
  class Layer;

  void plan(const Step& step, const CpuCache& cache, int layer);
  void add_tiles(const StepSequence& sequence, int64_t first_page, const LatentShape& shape);

  Processor processor_;
  TileRunner& runner_;
  Indexer indexer_;
  std::vector<uint8_t*> pages_;  // this layer's part of each sequence's pages
  std::vector<LatentToken> tokens_;
  std::vector<Tile> tiles_;
  std::vector<Scratch> scratch_;  // per thread
};

}  // namespace lockstep::cpu
