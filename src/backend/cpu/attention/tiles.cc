#include "backend/cpu/attention/tiles.h"

namespace lockstep::cpu {
namespace {

// With fewer tiles than this for each thread, threads share a tile's KV splits.
constexpr int64_t kTilesPerThread = 4;
// Shared KV splits go in waves, so that their partial results take about this much for each thread at any length.
constexpr int64_t kWaveFloats = int64_t{1} << 19;

}  // namespace

int64_t TileRunner::scratch_bytes(int threads, int64_t tile_rows, HeadLayout layout) {
  const int64_t tile_floats = tile_rows * layout.partial_floats();
  return threads * ((2 + 2 * kTilesPerThread) * tile_floats + kWaveFloats) * int64_t{sizeof(float)};
}

bool TileRunner::spreads(std::span<const Tile> tiles) const {
  const int threads = processor_.pool.threads();
  return threads > 1 && std::ssize(tiles) < kTilesPerThread * threads &&
         std::ranges::any_of(tiles, [](const Tile& tile) { return tile.splits() > 1; });
}

void TileRunner::run(std::span<const Tile> tiles, const TileWork& work) {
  int64_t rows = 0;
  for (const Tile& tile : tiles) rows = std::max(rows, tile.rows);
  const int64_t tile_floats = rows * work.layout.partial_floats();
  spreads(tiles) ? run_spread(tiles, work, tile_floats) : run_whole(tiles, work, tile_floats);
}

// A row whose window begins in this KV split has nothing to merge with.
void TileRunner::merge(const Tile& tile, int64_t split, HeadLayout layout, const float* partials, float* merged) const {
  const int64_t floats = layout.partial_floats();
  const int64_t begun = tile.end_seeing(split - 1);
  for (int64_t i = tile.first_seeing(split); i < begun; ++i) {
    processor_.kernels.merge_partial(partials + i * floats, layout.size, merged + i * floats);
  }
  std::copy(partials + begun * floats, partials + tile.end_seeing(split) * floats, merged + begun * floats);
}

void TileRunner::run_whole(std::span<const Tile> tiles, const TileWork& work, int64_t tile_floats) {
  processor_.pool.for_each(std::ssize(tiles), 1, [&](int64_t index, int thread) {
    const Tile& tile = tiles[index];
    auto* merged = scratch_[thread].get<float>(2 * tile_floats);
    work.load_queries(tile, thread);
    work.attend(tile, tile.first_split(), thread, merged);
    for (int64_t split = tile.first_split() + 1; split < tile.end_split; ++split) {
      work.attend(tile, split, thread, merged + tile_floats);
      merge(tile, split, work.layout, merged + tile_floats, merged);
    }
    work.finish(tile, merged);
  });
}

void TileRunner::run_spread(std::span<const Tile> tiles, const TileWork& work, int64_t tile_floats) {
  ThreadPool& pool = processor_.pool;
  const int64_t longest = std::ranges::max(tiles, {}, &Tile::splits).splits();
  const int64_t wave = std::min(longest, ceil_div(pool.threads() * kWaveFloats, std::ssize(tiles) * tile_floats));
  auto* all = spread_partials_.get<float>(std::ssize(tiles) * (wave + 1) * tile_floats);
  // The results of a tile's first KV split become the merged ones.
  const auto results = [&](int64_t tile, int64_t nth) {
    return all + (tile * (wave + 1) + (nth == 0 ? 0 : 1 + nth % wave)) * tile_floats;
  };
  for (int64_t done = 0; done < longest; done += wave) {
    first_items_.assign(1, 0);
    for (const Tile& tile : tiles) {
      first_items_.push_back(first_items_.back() + std::clamp<int64_t>(tile.splits() - done, 0, wave));
    }
    pool.for_each(first_items_.back(), 1, [&](int64_t item, int thread) {
      const int64_t index = std::ranges::upper_bound(first_items_, item) - first_items_.begin() - 1;
      const int64_t nth = done + item - first_items_[index];
      work.load_queries(tiles[index], thread);
      work.attend(tiles[index], tiles[index].first_split() + nth, thread, results(index, nth));
    });
    pool.for_each(std::ssize(tiles), 1, [&](int64_t index, int) {
      const Tile& tile = tiles[index];
      for (int64_t nth = std::max<int64_t>(done, 1); nth < std::min(done + wave, tile.splits()); ++nth) {
        merge(tile, tile.first_split() + nth, work.layout, results(index, nth), results(index, 0));
      }
      if (done + wave >= longest) work.finish(tile, results(index, 0));
    });
  }
}

}  // namespace lockstep::cpu
