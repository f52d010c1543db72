#pragma once

#include <vector>

#include "backend/cpu/attention/kv_pages.h"
#include "backend/cpu/attention/rope.h"
#include "backend/cpu/attention/tiles.h"

namespace lockstep::cpu {

// Causal GQA over all of the past, or over a window of it.
class Attention {
 public:
  Attention(Processor processor, TileRunner& runner)
      : processor_(processor), runner_(runner), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(const CacheShape& shape, int64_t step_rows, int threads);

  // As Operations::attend_shared.
  void run(const Step& step, const FloatRows& queries, const FloatRows& projected, const AttentionWeights& weights,
           bool is_last, const CpuCache& cache, const FloatRows& out);

 private:
  class Layer;

  void plan_tiles(const Step& step, const AttentionShape& shape);
  void store_rows(const Layer& layer, const std::vector<uint8_t*>& targets, int64_t kv_heads);

  Processor processor_;
  TileRunner& runner_;
  RopeTable rope_;
  KvPages pages_;
  std::vector<int32_t> positions_;  // each row's cache index
  std::vector<RopePosition> rope_positions_;
  std::vector<Tile> tiles_;
  std::vector<Scratch> scratch_;  // per thread
};

}  // namespace lockstep::cpu
