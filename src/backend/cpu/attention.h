#pragma once

#include <vector>

#include "backend/cpu/cache.h"
#include "backend/cpu/resources.h"
#include "backend/cpu/rotary.h"

namespace lockstep::cpu {

// Causal attention over the paged cache. A row's result is its segments' partial results merged in order of position,
// whether one thread computes them all or they are spread over many.
class Attention {
 public:
  explicit Attention(Processor processor) : processor_(processor), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(int threads);

  void run(const Step& step, const FloatRows& projected, const AttentionWeights& weights, const CpuCache& cache,
           const FloatRows& out);

 private:
  class Layer;

  // Consecutive query rows of one sequence and key/value head; rows count through the heads of a token first.
  struct Tile {
    const StepSequence* sequence;
    int64_t kv_head;
    int64_t first_row;
    int64_t rows;
    int64_t segments;
  };

  void plan(const Step& step, const AttentionShape& shape, int layer, const CpuCache& cache);
  void run_whole_tiles(const Layer& layer, bool tiles_store);
  void run_spread_segments(const Layer& layer);

  Processor processor_;
  RotaryTable rotary_;
  std::vector<int32_t> positions_;   // of each row
  std::vector<uint8_t*> pages_;      // this layer's part of each of the step's pages
  std::vector<uint8_t*> row_pages_;  // where each row's key and value go
  std::vector<Tile> tiles_;
  std::vector<int64_t> first_items_;  // of each tile, when segments are spread
  std::vector<Scratch> scratch_;      // per thread
  Scratch spread_partials_;
};

}  // namespace lockstep::cpu
