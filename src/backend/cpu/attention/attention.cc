#include "backend/cpu/attention/attention.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "backend/common/two_way.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kTileRows = 48;

// One thread's working memory.
struct TileMemory {
  std::array<float, kMaxHeadSize> head;
  std::array<int16_t, kTileRows * kCodeStride> codes;
  std::array<float, kTileRows> scales;
};

std::optional<RowNorm> optional_norm(const Kernels& kernels, const Norm& norm, int64_t width) {
  if (norm.weight == nullptr) return std::nullopt;
  return RowNorm(kernels, norm, width);
}

}  // namespace

class Attention::Layer final : public TileWork {
 public:
  Layer(Attention& owner, const AttentionShape& shape, KvType type, const AttentionWeights& weights,
        const FloatRows& queries, const FloatRows& projected, const FloatRows& out)
      : TileWork(head_layout(shape, type)),
        owner_(owner),
        kernels_(owner.processor_.kernels),
        shape_(shape),
        size_(shape.head_size),
        query_norm_(optional_norm(kernels_, weights.query_norm, size_)),
        key_norm_(optional_norm(kernels_, weights.key_norm, size_)),
        value_norm_(optional_norm(kernels_, weights.value_norm, size_)),
        sinks_(weights.sinks != nullptr ? CpuVector::values(weights.sinks, shape.heads, "attention's sinks") : nullptr),
        queries_(queries),
        projected_(projected),
        out_(out) {}

  void store(int64_t row, int64_t kv_head, uint8_t* target, int thread) const {
    TileMemory& memory = memory_of(thread);
    const int64_t token = owner_.positions_[row] % kPageTokens;
    uint8_t* page = target + kv_head * layout.bytes();
    const float* key = projected_.row(row) + shape_.query_width() + kv_head * size_;
    float* head = memory.head.data();
    int16_t* key_codes = memory.codes.data();
    int16_t* value_codes = key_codes + kCodeStride;
    const auto encode = [&](HeadCoding coding, int16_t* codes, int64_t scales_at) {
      const float scale = kernels_.encode_head(head, layout.size, layout.is_8_bit ? HeadCoding::kByte : coding, codes);
      memcpy(page + scales_at + token * sizeof(float), &scale, sizeof(float));
    };
    load_head(key, key_norm_, head);
    owner_.rope_.rotate(row, head);
    encode(HeadCoding::kKey, key_codes, layout.key_scales_at());
    load_head(key + shape_.kv_heads * size_, value_norm_, head);
    encode(HeadCoding::kValue, value_codes, layout.value_scales_at());
    (layout.is_8_bit ? scatter<int8_t> : scatter<int16_t>)(key_codes, value_codes, layout, token, page);
  }

  void load_queries(const Tile& tile, int thread) const override {
    for (int64_t i = 0; tiles_store && i < tile.sequence->rows; ++i) {
      const int64_t row = tile.sequence->first_row + i;
      store(row, tile.kv_head, owner_.pages_.early_targets()[row], thread);
    }
    TileMemory& memory = memory_of(thread);
    float* head = memory.head.data();
    for (int64_t i = 0; i < tile.rows; ++i) {
      load_head(raw_query(tile, i), query_norm_, head);
      owner_.rope_.rotate(tile.step_row(i), head);
      memory.scales[i] = shape_.score_scale *
                         kernels_.encode_head(head, layout.size, HeadCoding::kQuery, &memory.codes[i * kCodeStride]);
    }
  }

  // Keys that a row does not see add exact zeros, so leaving out the pages before the tile's windows changes no bit.
  void attend(const Tile& tile, int64_t split, int thread, float* partials) const override {
    const TileMemory& memory = memory_of(thread);
    const int64_t first = tile.first_seeing(split);
    const int64_t end = tile.end_seeing(split);
    const int64_t first_page = std::max(split * kSplitPages, tile.first_key(first) / kPageTokens);
    std::array<KeyRange, kTileRows> visible;
    for (int64_t i = first; i < end; ++i) {
      visible[i] = {std::max<int64_t>(tile.first_key(i) - first_page * kPageTokens, 0),
                    std::min(tile.end_key(i), (split + 1) * kSplitKeys) - first_page * kPageTokens};
    }
    SplitWork work{.layout = layout,
                   .queries = &memory.codes[first * kCodeStride],
                   .query_scales = &memory.scales[first],
                   .visible = &visible[first],
                   .rows = end - first,
                   .partials = partials + first * layout.partial_floats()};
    const auto page_of = [&](int64_t index) {
      return owner_.pages_.page(tile.first_page + index) + tile.kv_head * layout.bytes();
    };
    for (int64_t page = 0; page * kPageTokens < visible[end - 1].end; ++page) {
      work.pages[page] = page_of(first_page + page);
    }
    work.following = page_of(split + 1 < tile.end_split ? (split + 1) * kSplitPages : tile.first_key(0) / kPageTokens);
    kernels_.attend_split(work);
  }

  void finish(const Tile& tile, const float* merged) const override {
    for (int64_t i = 0; i < tile.rows; ++i, merged += layout.partial_floats()) {
      float* out = out_.row(tile.step_row(i)) + tile.head(i) * size_;
      divide_by_weights(merged, size_, out, sinks_ != nullptr ? sinks_ + tile.head(i) : nullptr);
      if (shape_.gated) kernels_.gate_by_sigmoid(raw_query(tile, i) + size_, out, out, size_);
    }
  }

  bool tiles_store = false;  // each tile writes its sequence's keys and values before it loads its queries

 private:
  TileMemory& memory_of(int thread) const { return *owner_.scratch_[thread].get<TileMemory>(1); }
  const float* raw_query(const Tile& tile, int64_t i) const {
    return queries_.row(tile.step_row(i)) + tile.head(i) * size_ * (shape_.gated ? 2 : 1);
  }

  void load_head(const float* from, const std::optional<RowNorm>& norm, float* to) const {
    if (norm) {
      norm->apply(from, to);
    } else {
      std::copy_n(from, size_, to);
    }
    std::fill(to + size_, to + layout.size, 0.0F);
  }

  Attention& owner_;
  const Kernels& kernels_;
  const AttentionShape& shape_;
  const int64_t size_;
  const std::optional<RowNorm> query_norm_;
  const std::optional<RowNorm> key_norm_;
  const std::optional<RowNorm> value_norm_;
  const float* const sinks_;
  const FloatRows queries_;
  const FloatRows projected_;
  const FloatRows out_;
};

int64_t Attention::scratch_bytes(const CacheShape& shape, int64_t step_rows, int threads) {
  int64_t bytes = 0;
  for (const AttentionShape& layer : shape.attention_layers) {
    bytes = std::max(bytes, KvPages::scratch_bytes(layer, shape.kv_type, step_rows) +
                                TileRunner::scratch_bytes(threads, kTileRows, head_layout(layer, shape.kv_type)));
  }
  return bytes + threads * int64_t{sizeof(TileMemory)};
}

void Attention::plan_tiles(const Step& step, const AttentionShape& shape) {
  positions_.clear();
  rope_positions_.clear();
  tiles_.clear();
  const int64_t group = shape.heads / shape.kv_heads;
  for (size_t index = 0; index < step.sequences.size(); ++index) {
    const StepSequence& sequence = step.sequences[index];
    for (int row = 0; row < sequence.rows; ++row) {
      positions_.push_back(sequence.position + row);
      rope_positions_.push_back(rope_position(step, sequence, row));
    }
    for_each_run(step, sequence, shape.window, [&](int first, int end, bool is_two_way) {
      for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
        // Later rows cost more, so they go first.
        for (int64_t rest = end * group; rest > first * group; rest -= kTileRows) {
          const int64_t rows = std::min(kTileRows, rest - first * group);
          Tile& tile = tiles_.emplace_back(Tile{.sequence = &sequence,
                                                .first_page = pages_.first_page(index),
                                                .kv_head = kv_head,
                                                .group = group,
                                                .window = shape.window,
                                                .first_row = rest - rows,
                                                .rows = rows,
                                                .two_way_end = is_two_way ? sequence.position + end : 0});
          tile.end_split = ceil_div(tile.end_key(rows - 1), kSplitKeys);
        }
      }
    });
  }
}

// Neighbouring tokens share cache lines, so a thread takes a run of them.
void Attention::store_rows(const Layer& layer, const std::vector<uint8_t*>& targets, int64_t kv_heads) {
  const int64_t rows = std::ssize(targets);
  processor_.pool.for_each(rows * kv_heads, std::min(rows, kPanelRows), [&](int64_t item, int thread) {
    if (targets[item % rows] != nullptr) layer.store(item % rows, item / rows, targets[item % rows], thread);
  });
}

void Attention::run(const Step& step, const FloatRows& queries, const FloatRows& projected,
                    const AttentionWeights& weights, bool is_last, const CpuCache& cache, const FloatRows& out) {
  const AttentionShape& shape = cache.shape().attention_layers[weights.layer];
  Layer layer(*this, shape, cache.shape().kv_type, weights, queries, projected, out);
  pages_.plan(step, cache, weights.layer);
  plan_tiles(step, shape);
  rope_.prepare(rope_positions_, shape, weights.frequencies, processor_.pool);
  // A tile that is the only reader of its new keys and values can write them itself, which saves a loop.
  layer.tiles_store = step.sequences.size() == 1 && std::ssize(tiles_) == shape.kv_heads && !runner_.spreads(tiles_);
  if (!layer.tiles_store) store_rows(layer, pages_.early_targets(), shape.kv_heads);
  runner_.run(tiles_, layer);
  if (is_last) store_rows(layer, pages_.late_targets(), shape.kv_heads);
}

}  // namespace lockstep::cpu
