#include "backend/cpu/attention.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "backend/cpu/scalar_math.h"
#include "base/error.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kTileRows = 48;
// With fewer tiles than this for each thread, threads share a tile's segments.
constexpr int64_t kTilesPerThread = 4;

// Queries, the merged results and one segment's results.
int64_t tile_floats(const HeadLayout& layout) { return kTileRows * (layout.size + 2 * layout.partial_floats()); }

void merge(float* merged, const float* partial, int64_t size) {
  const float best = std::max(merged[size], partial[size]);
  const float keep = exp_negative(best - merged[size]);
  const float take = exp_negative(best - partial[size]);
  for (int64_t i = 0; i < size; ++i) merged[i] = merged[i] * keep + partial[i] * take;
  merged[size] = best;
  merged[size + 1] = merged[size + 1] * keep + partial[size + 1] * take;
}

template <class Element>
void scatter_key(const uint8_t* key, int64_t size, uint8_t* to) {
  for (int64_t i = 0; i < size; ++i)
    memcpy(to + i * kPanelRows * sizeof(Element), key + i * sizeof(Element), sizeof(Element));
}

std::optional<RowNorm> optional_norm(const Kernels& kernels, const Norm& norm, int64_t width) {
  if (norm.weight == nullptr) return std::nullopt;
  return RowNorm(kernels, norm, width);
}

}  // namespace

// The arithmetic of one call. Its functions run on any thread.
class Attention::Layer {
 public:
  Layer(const Attention& owner, const AttentionShape& shape, KvType type, const AttentionWeights& weights,
        const FloatRows& projected, const FloatRows& out)
      : layout(head_layout(shape, type)),
        owner_(owner),
        kernels_(owner.processor_.kernels),
        shape_(shape),
        group_(shape.heads / shape.kv_heads),
        size_(shape.head_size),
        query_norm_(optional_norm(kernels_, weights.query_norm, size_)),
        key_norm_(optional_norm(kernels_, weights.key_norm, size_)),
        projected_(projected),
        out_(out) {}

  void store(int64_t row, int64_t kv_head, float* scratch) const {
    const int64_t token = owner_.positions_[row] % kPageTokens;
    const int64_t bytes = layout.element_bytes();
    uint8_t* page = owner_.row_pages_[row] + kv_head * layout.bytes();
    auto* encoded = reinterpret_cast<uint8_t*>(scratch + layout.size);
    const float* key = projected_.row(row) + shape_.query_width() + kv_head * size_;

    load_head(key, key_norm_, scratch);
    owner_.rotary_.rotate(row, scratch);
    const float key_scale = kernels_.encode_head(scratch, layout, encoded);
    (layout.is_8_bit ? scatter_key<uint8_t> : scatter_key<uint16_t>)(encoded, layout.size,
                                                                     page + layout.key_panel_at(token / kPanelRows) +
                                                                         token % kPanelRows * bytes);

    load_head(key + shape_.kv_heads * size_, std::nullopt, scratch);
    const float value_scale = kernels_.encode_head(scratch, layout, encoded);
    const int64_t run = kPanelRows * bytes;
    for (int64_t panel = 0; panel < layout.size / kPanelRows; ++panel) {
      memcpy(page + layout.value_panel_at(panel) + token * run, encoded + panel * run, run);
    }
    if (!layout.is_8_bit) return;
    memcpy(page + layout.key_scales_at() + token * sizeof(float), &key_scale, sizeof(float));
    memcpy(page + layout.value_scales_at() + token * sizeof(float), &value_scale, sizeof(float));
  }

  void load_queries(const Tile& tile, float* queries) const {
    for (int64_t i = 0; i < tile.rows; ++i) {
      float* query = queries + i * layout.size;
      load_head(raw_query(tile, i), query_norm_, query);
      owner_.rotary_.rotate(step_row(tile, i), query);
      const float scale = shape_.score_scale;
      for (int64_t j = 0; j < size_; ++j) query[j] *= scale;
    }
  }

  // Rows before the segment's first key get no partial result.
  void attend(const Tile& tile, int64_t segment, const float* queries, float* partials) const {
    std::array<int32_t, kTileRows> visible;
    const int64_t first = first_seeing(tile, segment);
    for (int64_t i = first; i < tile.rows; ++i) {
      visible[i] = static_cast<int32_t>(std::min(position(tile, i) + 1 - segment * kSegmentKeys, kSegmentKeys));
    }
    SegmentWork work{.layout = layout,
                     .queries = queries + first * layout.size,
                     .visible = &visible[first],
                     .rows = tile.rows - first,
                     .partials = partials + first * layout.partial_floats()};
    for (int64_t page = 0; page * kPageTokens < visible[tile.rows - 1]; ++page) {
      work.pages[page] =
          owner_.pages_[tile.sequence->first_page + segment * kSegmentPages + page] + tile.kv_head * layout.bytes();
    }
    kernels_.attend_segment(work);
  }

  void merge_segment(const Tile& tile, int64_t segment, const float* partials, float* merged) const {
    for (int64_t i = first_seeing(tile, segment); i < tile.rows; ++i) {
      merge(merged + i * layout.partial_floats(), partials + i * layout.partial_floats(), layout.size);
    }
  }

  void finish(const Tile& tile, const float* merged) const {
    for (int64_t i = 0; i < tile.rows; ++i, merged += layout.partial_floats()) {
      float* out = out_.row(step_row(tile, i)) + head(tile, i) * size_;
      const float scale = 1 / merged[layout.size + 1];
      for (int64_t j = 0; j < size_; ++j) out[j] = merged[j] * scale;
      if (shape_.gated) kernels_.gate_by_sigmoid(raw_query(tile, i) + size_, out, out, size_);
    }
  }

  const HeadLayout layout;

 private:
  int64_t token(const Tile& tile, int64_t i) const { return (tile.first_row + i) / group_; }
  int64_t step_row(const Tile& tile, int64_t i) const { return tile.sequence->first_row + token(tile, i); }
  int64_t position(const Tile& tile, int64_t i) const { return tile.sequence->position + token(tile, i); }
  int64_t head(const Tile& tile, int64_t i) const { return tile.kv_head * group_ + (tile.first_row + i) % group_; }
  int64_t first_seeing(const Tile& tile, int64_t segment) const {
    return std::max<int64_t>((segment * kSegmentKeys - tile.sequence->position) * group_ - tile.first_row, 0);
  }
  const float* raw_query(const Tile& tile, int64_t i) const {
    return projected_.row(step_row(tile, i)) + head(tile, i) * size_ * (shape_.gated ? 2 : 1);
  }

  void load_head(const float* from, const std::optional<RowNorm>& norm, float* to) const {
    if (norm) {
      norm->apply(from, to);
    } else {
      std::copy_n(from, size_, to);
    }
    std::fill(to + size_, to + layout.size, 0.0F);
  }

  const Attention& owner_;
  const Kernels& kernels_;
  const AttentionShape& shape_;
  const int64_t group_;
  const int64_t size_;
  const std::optional<RowNorm> query_norm_;
  const std::optional<RowNorm> key_norm_;
  const FloatRows projected_;
  const FloatRows out_;
};

int64_t Attention::scratch_bytes(const CacheShape& shape, int threads) {
  int64_t floats = 0;
  for (const AttentionShape& layer : shape.attention_layers) {
    floats = std::max(floats, tile_floats(head_layout(layer, shape.kv_type)));
  }
  return threads * floats * int64_t{sizeof(float)};
}

void Attention::plan(const Step& step, const AttentionShape& shape, int layer, const CpuCache& cache) {
  positions_.clear();
  row_pages_.clear();
  tiles_.clear();
  pages_.resize(step.pages.size());
  const int64_t group = shape.heads / shape.kv_heads;
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    const int end_page = sequence.first_page + ceil_div(end, kPageTokens);
    if (sequence.first_page < 0 || end_page > std::ssize(step.pages)) {
      fail("a step lists too few pages for a sequence of {} tokens", end);
    }
    for (int page = sequence.first_page; page < end_page; ++page) pages_[page] = cache.page(step.pages[page], layer);
    for (int position = sequence.position; position < end; ++position) {
      positions_.push_back(position);
      row_pages_.push_back(pages_[sequence.first_page + position / kPageTokens]);
    }
    for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      // Later rows cost more, so they go first.
      for (int64_t rest = sequence.rows * group; rest > 0; rest -= kTileRows) {
        const int64_t rows = std::min(kTileRows, rest);
        const int64_t last_position = sequence.position + (rest - 1) / group;
        tiles_.push_back({&sequence, kv_head, rest - rows, rows, last_position / kSegmentKeys + 1});
      }
    }
  }
}

void Attention::run(const Step& step, const FloatRows& projected, const AttentionWeights& weights,
                    const CpuCache& cache, const FloatRows& out) {
  const AttentionShape& shape = cache.shape().attention_layers[weights.layer];
  const Layer layer(*this, shape, cache.shape().kv_type, weights, projected, out);
  plan(step, shape, weights.layer, cache);
  ThreadPool& pool = processor_.pool;
  rotary_.prepare(positions_, shape, weights.frequencies, pool);
  // Neighbouring tokens share cache lines, so a thread takes a run of them.
  pool.for_each(projected.count * shape.kv_heads, std::min(projected.count, kPanelRows), [&](int64_t item, int thread) {
    layer.store(item % projected.count, item / projected.count, scratch_[thread].get<float>(tile_floats(layer.layout)));
  });
  const bool is_long = std::any_of(tiles_.begin(), tiles_.end(), [](const Tile& tile) { return tile.segments > 1; });
  if (is_long && pool.threads() > 1 && std::ssize(tiles_) < kTilesPerThread * pool.threads()) {
    run_spread_segments(layer);
  } else {
    run_whole_tiles(layer);
  }
}

void Attention::run_whole_tiles(const Layer& layer) {
  processor_.pool.for_each(std::ssize(tiles_), 1, [&](int64_t index, int thread) {
    const Tile& tile = tiles_[index];
    auto* queries = scratch_[thread].get<float>(tile_floats(layer.layout));
    float* merged = queries + tile.rows * layer.layout.size;
    float* partials = merged + tile.rows * layer.layout.partial_floats();
    layer.load_queries(tile, queries);
    layer.attend(tile, 0, queries, merged);
    for (int64_t segment = 1; segment < tile.segments; ++segment) {
      layer.attend(tile, segment, queries, partials);
      layer.merge_segment(tile, segment, partials, merged);
    }
    layer.finish(tile, merged);
  });
}

void Attention::run_spread_segments(const Layer& layer) {
  first_items_.assign(1, 0);
  int64_t rows = 0;
  for (const Tile& tile : tiles_) {
    first_items_.push_back(first_items_.back() + tile.segments);
    rows = std::max(rows, tile.rows);
  }
  const int64_t item_floats = rows * layer.layout.partial_floats();
  auto* partials = spread_partials_.get<float>(first_items_.back() * item_floats);
  processor_.pool.for_each(first_items_.back(), 1, [&](int64_t item, int thread) {
    const auto first_item = std::upper_bound(first_items_.begin(), first_items_.end(), item) - 1;
    const Tile& tile = tiles_[first_item - first_items_.begin()];
    auto* queries = scratch_[thread].get<float>(tile_floats(layer.layout));
    layer.load_queries(tile, queries);
    layer.attend(tile, item - *first_item, queries, partials + item * item_floats);
  });
  processor_.pool.for_each(std::ssize(tiles_), 1, [&](int64_t index, int) {
    const Tile& tile = tiles_[index];
    float* merged = partials + first_items_[index] * item_floats;
    for (int64_t segment = 1; segment < tile.segments; ++segment) {
      layer.merge_segment(tile, segment, merged + segment * item_floats, merged);
    }
    layer.finish(tile, merged);
  });
}

}  // namespace lockstep::cpu
