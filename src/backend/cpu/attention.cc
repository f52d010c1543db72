#include "backend/cpu/attention.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/error.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kTileRows = 48;
// With fewer tiles than this for each thread, threads share a tile's segments.
constexpr int64_t kTilesPerThread = 4;

// One thread's working memory. The results of a tile's first segment become the merged ones.
struct TileMemory {
  static constexpr int64_t kPartialFloats = kTileRows * HeadLayout{kMaxHeadSize}.partial_floats();

  std::array<float, kMaxHeadSize> head;
  std::array<int16_t, kTileRows * kCodeStride> codes;
  std::array<float, kTileRows> scales;
  std::array<float, kPartialFloats> merged;
  std::array<float, kPartialFloats> partials;
};

// Puts a token's key and value in their places in one head's part of a page.
template <class Element>
void scatter(const int16_t* key, const int16_t* value, const HeadLayout layout, int64_t token, uint8_t* page) {
  auto* keys = reinterpret_cast<Element*>(page + layout.key_panel_at(token / kPanelRows)) + token % kPanelRows * 2;
  for (int64_t i = 0; i < layout.size; i += 2) {
    keys[i * kPanelRows] = static_cast<Element>(key[i]);
    keys[i * kPanelRows + 1] = static_cast<Element>(key[i + 1]);
  }
  for (int64_t panel = 0; panel < layout.size / kPanelRows; ++panel) {
    auto* values =
        reinterpret_cast<Element*>(page + layout.value_panel_at(panel)) + token / 2 * 2 * kPanelRows + token % 2;
    for (int64_t i = 0; i < kPanelRows; ++i) values[2 * i] = static_cast<Element>(value[panel * kPanelRows + i]);
  }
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

  void store(int64_t row, int64_t kv_head, TileMemory& memory) const {
    const int64_t token = owner_.positions_[row] % kPageTokens;
    uint8_t* page = owner_.row_pages_[row] + kv_head * layout.bytes();
    const float* key = projected_.row(row) + shape_.query_width() + kv_head * size_;
    float* head = memory.head.data();
    int16_t* key_codes = memory.codes.data();
    int16_t* value_codes = key_codes + kCodeStride;
    const auto encode = [&](HeadCoding coding, int16_t* codes, int64_t scales_at) {
      const float scale = kernels_.encode_head(head, layout.size, layout.is_8_bit ? HeadCoding::kByte : coding, codes);
      memcpy(page + scales_at + token * sizeof(float), &scale, sizeof(float));
    };
    load_head(key, key_norm_, head);
    owner_.rotary_.rotate(row, head);
    encode(HeadCoding::kKey, key_codes, layout.key_scales_at());
    load_head(key + shape_.kv_heads * size_, std::nullopt, head);
    encode(HeadCoding::kValue, value_codes, layout.value_scales_at());
    (layout.is_8_bit ? scatter<int8_t> : scatter<int16_t>)(key_codes, value_codes, layout, token, page);
  }

  void load_queries(const Tile& tile, TileMemory& memory) const {
    float* head = memory.head.data();
    for (int64_t i = 0; i < tile.rows; ++i) {
      load_head(raw_query(tile, i), query_norm_, head);
      owner_.rotary_.rotate(step_row(tile, i), head);
      memory.scales[i] = shape_.score_scale *
                         kernels_.encode_head(head, layout.size, HeadCoding::kQuery, &memory.codes[i * kCodeStride]);
    }
  }

  // Rows before the segment's first key get no partial result.
  void attend(const Tile& tile, int64_t segment, const TileMemory& memory, float* partials) const {
    std::array<int32_t, kTileRows> visible;
    const int64_t first = first_seeing(tile, segment);
    for (int64_t i = first; i < tile.rows; ++i) {
      visible[i] = static_cast<int32_t>(std::min(position(tile, i) + 1 - segment * kSegmentKeys, kSegmentKeys));
    }
    SegmentWork work{.layout = layout,
                     .queries = &memory.codes[first * kCodeStride],
                     .query_scales = &memory.scales[first],
                     .visible = &visible[first],
                     .rows = tile.rows - first,
                     .partials = partials + first * layout.partial_floats()};
    const auto page_of = [&](int64_t index) {
      return owner_.pages_[tile.sequence->first_page + index] + tile.kv_head * layout.bytes();
    };
    for (int64_t page = 0; page * kPageTokens < visible[tile.rows - 1]; ++page) {
      work.pages[page] = page_of(segment * kSegmentPages + page);
    }
    work.following = page_of(segment + 1 < tile.segments ? (segment + 1) * kSegmentPages : 0);
    kernels_.attend_segment(work);
  }

  void merge_segment(const Tile& tile, int64_t segment, const float* partials, float* merged) const {
    for (int64_t i = first_seeing(tile, segment); i < tile.rows; ++i) {
      kernels_.merge_partial(partials + i * layout.partial_floats(), layout.size, merged + i * layout.partial_floats());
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

int64_t Attention::scratch_bytes(int threads) { return threads * int64_t{sizeof(TileMemory)}; }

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
  const bool is_long = std::any_of(tiles_.begin(), tiles_.end(), [](const Tile& tile) { return tile.segments > 1; });
  const bool spreads = is_long && pool.threads() > 1 && std::ssize(tiles_) < kTilesPerThread * pool.threads();
  // A tile that is the only reader of its new keys and values can write them itself, which saves a loop.
  const bool is_one_tile_a_head = step.sequences.size() == 1 && std::ssize(tiles_) == shape.kv_heads;
  if (is_one_tile_a_head && !spreads) return run_whole_tiles(layer, true);
  // Neighbouring tokens share cache lines, so a thread takes a run of them.
  pool.for_each(projected.count * shape.kv_heads, std::min(projected.count, kPanelRows), [&](int64_t item, int thread) {
    layer.store(item % projected.count, item / projected.count, *scratch_[thread].get<TileMemory>(1));
  });
  spreads ? run_spread_segments(layer) : run_whole_tiles(layer, false);
}

void Attention::run_whole_tiles(const Layer& layer, bool tiles_store) {
  processor_.pool.for_each(std::ssize(tiles_), 1, [&](int64_t index, int thread) {
    const Tile& tile = tiles_[index];
    TileMemory& memory = *scratch_[thread].get<TileMemory>(1);
    for (int64_t row = 0; tiles_store && row < tile.sequence->rows; ++row) {
      layer.store(tile.sequence->first_row + row, tile.kv_head, memory);
    }
    layer.load_queries(tile, memory);
    layer.attend(tile, 0, memory, memory.merged.data());
    for (int64_t segment = 1; segment < tile.segments; ++segment) {
      layer.attend(tile, segment, memory, memory.partials.data());
      layer.merge_segment(tile, segment, memory.partials.data(), memory.merged.data());
    }
    layer.finish(tile, memory.merged.data());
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
    TileMemory& memory = *scratch_[thread].get<TileMemory>(1);
    layer.load_queries(tile, memory);
    layer.attend(tile, item - *first_item, memory, partials + item * item_floats);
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
