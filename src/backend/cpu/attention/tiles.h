#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backend/cpu/runtime/resources.h"
#include "backend/cpu/simd/scalar_math.h"

namespace lockstep::cpu {

// Consecutive query rows of one sequence that read the same keys; rows count through the heads of a token first.
struct Tile {
  const StepSequence* sequence;
  int64_t first_page;  // where the caller's list of pages has, or would have, the one for position 0
  int64_t kv_head;
  int64_t group;  // query heads for each key head
  int64_t window;
  int64_t first_row;
  int64_t rows;
  int64_t end_split;
  int64_t two_way_end = 0;  // if not 0, all rows see the keys up to this position

  int64_t token(int64_t i) const { return (first_row + i) / group; }
  int64_t step_row(int64_t i) const { return sequence->first_row + token(i); }
  int64_t position(int64_t i) const { return sequence->position + token(i); }
  int64_t head(int64_t i) const { return kv_head * group + (first_row + i) % group; }
  int64_t first_key(int64_t i) const { return window == 0 ? 0 : std::max<int64_t>(position(i) + 1 - window, 0); }
  int64_t end_key(int64_t i) const { return two_way_end > 0 ? two_way_end : position(i) + 1; }
  int64_t first_split() const { return first_key(0) / kSplitKeys; }
  int64_t splits() const { return end_split - first_split(); }

  // The rows that see a KV split are [first_seeing, end_seeing).
  int64_t first_seeing(int64_t split) const { return two_way_end > 0 ? 0 : rows_before(split * kSplitKeys); }
  int64_t end_seeing(int64_t split) const {
    return window == 0 ? rows : rows_before((split + 1) * kSplitKeys + window - 1);
  }
  int64_t rows_before(int64_t position) const {
    return std::clamp<int64_t>((position - sequence->position) * group - first_row, 0, rows);
  }
};

// What one kind of attention does to a tile. Its functions run on any thread.
class TileWork {
 public:
  explicit TileWork(HeadLayout layout) : layout(layout) {}
  TileWork(const TileWork&) = delete;
  TileWork& operator=(const TileWork&) = delete;
  virtual ~TileWork() = default;

  // The queries stay in the thread's memory for its next calls of `attend`.
  virtual void load_queries(const Tile& tile, int thread) const = 0;
  // `partials` has room for every row of the tile; those that see the KV split get a result.
  virtual void attend(const Tile& tile, int64_t split, int thread, float* partials) const = 0;
  virtual void finish(const Tile& tile, const float* merged) const = 0;

  const HeadLayout layout;

 protected:
  void divide_by_weights(const float* merged, int64_t size, float* out, const float* sink = nullptr) const {
    float scale = 1 / merged[layout.size + 1];
    if (sink != nullptr) {
      const float gap = merged[layout.size] - *sink;
      const float keys = exp_negative(std::max(-gap, 0.0F));
      scale = keys / (keys * merged[layout.size + 1] + exp_negative(std::max(gap, 0.0F)));
    }
    for (int64_t i = 0; i < size; ++i) out[i] = merged[i] * scale;
  }
};

// A row's result is its KV splits' partial results merged in order, whether one thread computes them all or they are
// spread over many.
class TileRunner {
 public:
  explicit TileRunner(Processor processor) : processor_(processor), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(int threads, int64_t tile_rows, HeadLayout layout);

  // Whether threads will share the KV splits of a tile.
  bool spreads(std::span<const Tile> tiles) const;
  void run(std::span<const Tile> tiles, const TileWork& work);

 private:
  void run_whole(std::span<const Tile> tiles, const TileWork& work, int64_t tile_floats);
  void run_spread(std::span<const Tile> tiles, const TileWork& work, int64_t tile_floats);
  void merge(const Tile& tile, int64_t split, HeadLayout layout, const float* partials, float* merged) const;

  Processor processor_;
  std::vector<int64_t> first_items_;  // of each tile, when KV splits are spread
  std::vector<Scratch> scratch_;      // per thread
  Scratch spread_partials_;
};

}  // namespace lockstep::cpu
