#include "backend/cpu/attention/indexed_attention.h"

#include <algorithm>
#include <cstring>

#include "backend/common/validation.h"
#include "backend/cpu/attention/indexed_layout.h"
#include "backend/cpu/attention/kv_pages.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float);
constexpr int64_t kCode = sizeof(int16_t);

// Copies the keys, values and scales of `count` tokens that start at an even place and stay within a panel.
void copy_tokens(HeadLayout layout, const uint8_t* from, int64_t from_place, int64_t count, uint8_t* to,
                 int64_t place) {
  const auto keys_at = [&](int64_t token) {
    return layout.key_panel_at(token / kPanelRows) + token % kPanelRows * 2 * kCode;
  };
  for (int64_t at = 0; at < layout.size * kPanelRows * kCode; at += 2 * kPanelRows * kCode) {
    memcpy(to + keys_at(place) + at, from + keys_at(from_place) + at, count * 2 * kCode);
  }
  const auto copy = [&](int64_t at, int64_t bytes) {
    memcpy(to + at + place * bytes, from + at + from_place * bytes, count * bytes);
  };
  for (int64_t panel = 0; panel < layout.size / kPanelRows; ++panel)
    copy(layout.value_panel_at(panel), kPanelRows * kCode);
  copy(layout.key_scales_at(), kFloat);
  copy(layout.value_scales_at(), kFloat);
}

}  // namespace

IndexedLayout::IndexedLayout(const IndexedShape& shape)
    : head(head_layout(shape.attention, KvType::k16Bit)),
      pool_lanes(round_up<int64_t>(kPageTokens / shape.indexer.pool_tokens, 16)),
      pool_keys_at(shape.attention.kv_heads * head.bytes()),
      token_keys_at(pool_keys_at + shape.indexer.head_size * pool_lanes * kFloat),
      positions_at(token_keys_at + kFloat * kPageTokens * shape.indexer.head_size),
      bytes(positions_at + kPageTokens * int64_t{sizeof(RopePosition)}) {
  const IndexerShape& indexer = shape.indexer;
  if (indexer.pool_tokens % 2 != 0 || kPanelRows % indexer.pool_tokens != 0 || indexer.head_size > kMaxHeadSize) {
    fail("the CPU back end takes pools of 2, 4, 8, 16 or 32 tokens with keys of up to {} values, not {} with {}",
         kMaxHeadSize, indexer.pool_tokens, indexer.head_size);
  }
}

// Its functions run on any thread.
class IndexedAttention::Layer {
 public:
  Layer(IndexedAttention& owner, const IndexedShape& shape, const IndexedWeights& weights, const FloatRows& projected)
      : layout(shape),
        owner_(owner),
        kernels_(owner.processor_.kernels),
        shape_(shape.attention),
        indexer_(shape.indexer),
        query_norm_(kernels_, weights.query_norm, shape_.head_size),
        key_norm_(kernels_, weights.key_norm, shape_.head_size),
        index_query_norm_(kernels_, weights.index_query_norm, indexer_.head_size),
        index_key_norm_(kernels_, weights.index_key_norm, indexer_.head_size),
        projected_(projected) {}

  // Writes the cache, and the row's queries for the indexer.
  void store(int64_t row, float* index_queries) const {
    const LatentToken& token = owner_.tokens_[row];
    const int64_t size = shape_.head_size;
    std::array<float, kMaxHeadSize> head{};
    std::array<int16_t, kMaxHeadSize> key;
    std::array<int16_t, kMaxHeadSize> value;
    for (int64_t kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      uint8_t* page = token.page() + kv_head * layout.head.bytes();
      const auto encode = [&](HeadCoding coding, int16_t* codes, int64_t scales_at) {
        const float scale = kernels_.encode_head(head.data(), layout.head.size, coding, codes);
        memcpy(page + scales_at + token.place() * kFloat, &scale, kFloat);
      };
      const float* from = projected_.row(row) + shape_.query_width() + kv_head * size;
      key_norm_.apply(from, head.data());
      owner_.rope_.rotate(row, head.data());
      encode(HeadCoding::kKey, key.data(), layout.head.key_scales_at());
      std::copy_n(from + shape_.kv_heads * size, size, head.begin());
      encode(HeadCoding::kValue, value.data(), layout.head.value_scales_at());
      scatter<int16_t>(key.data(), value.data(), layout.head, token.place(), page);
    }
    const float* index = projected_.row(row) + shape_.projected_width();
    for (int64_t at = 0; at < indexer_.query_width(); at += indexer_.head_size) {
      index_query_norm_.apply(index + at, index_queries + at);
      owner_.rope_.rotate(row, index_queries + at);
    }
    std::copy_n(index + indexer_.query_width(), indexer_.head_size, token_key(token, token.place()));
    positions_of(token)[token.place()] = owner_.positions_[row];
  }

  // These two take the last token of a pool. `turn` is its row in the pools' RoPE table.
  RopePosition pool_position(const LatentToken& token) const {
    return positions_of(token)[token.place() + 1 - indexer_.pool_tokens];
  }
  void close_pool(const LatentToken& token, int64_t turn) const {
    std::array<float, kMaxHeadSize> mean{};
    for (int64_t place = token.place() + 1 - indexer_.pool_tokens; place <= token.place(); ++place) {
      const float* key = token_key(token, place);
      for (int64_t i = 0; i < indexer_.head_size; ++i) mean[i] += key[i] / static_cast<float>(indexer_.pool_tokens);
    }
    index_key_norm_.apply(mean.data(), mean.data());
    owner_.pool_rope_.rotate(turn, mean.data());
    float* pooled = reinterpret_cast<float*>(token.page() + layout.pool_keys_at) + token.place() / indexer_.pool_tokens;
    for (int64_t i = 0; i < indexer_.head_size; ++i) pooled[i * layout.pool_lanes] = mean[i];
  }

  void attend(int64_t row, int64_t kv_head, ThreadMemory& memory, float* out) const {
    const int64_t group = shape_.heads / shape_.kv_heads;
    const int64_t size = shape_.head_size;
    const int64_t floats = layout.head.partial_floats();
    const auto query = [&](int64_t i) {
      return projected_.row(row) + (kv_head * group + i) * size * (shape_.gated ? 2 : 1);
    };
    auto* codes = memory.codes.get<int16_t>(group * kCodeStride);
    auto* merged = memory.floats.get<float>(group * (2 * floats + 1));
    float* partials = merged + group * floats;
    float* scales = partials + group * floats;
    auto* visible = memory.ranges.get<KeyRange>(group);
    std::array<float, kMaxHeadSize> head{};
    for (int64_t i = 0; i < group; ++i) {
      query_norm_.apply(query(i), head.data());
      owner_.rope_.rotate(row, head.data());
      scales[i] = shape_.score_scale *
                  kernels_.encode_head(head.data(), layout.head.size, HeadCoding::kQuery, codes + i * kCodeStride);
    }
    const int64_t keys = tokens_read(indexer_, owner_.tokens_[row].position);
    for (int64_t first = 0; first < keys; first += kSplitKeys) {
      const int64_t count = std::min(keys - first, kSplitKeys);
      std::fill_n(visible, group, KeyRange{0, count});
      SplitWork work{.layout = layout.head,
                     .pages = split_pages(row, kv_head, first, count, memory),
                     .queries = codes,
                     .query_scales = scales,
                     .visible = visible,
                     .rows = group,
                     .partials = first == 0 ? merged : partials};
      work.following = work.pages[0];
      kernels_.attend_split(work);
      for (int64_t i = 0; first > 0 && i < group; ++i) {
        kernels_.merge_partial(partials + i * floats, layout.head.size, merged + i * floats);
      }
    }
    for (int64_t i = 0; i < group; ++i, merged += floats) {
      float* result = out + (kv_head * group + i) * size;
      const float scale = 1 / merged[layout.head.size + 1];
      for (int64_t column = 0; column < size; ++column) result[column] = merged[column] * scale;
      if (shape_.gated) kernels_.gate_by_sigmoid(query(i) + size, result, result, size);
    }
  }

  const IndexedLayout layout;

 private:
  float* token_key(const LatentToken& token, int64_t place) const {
    return reinterpret_cast<float*>(token.page() + layout.token_keys_at) + place * indexer_.head_size;
  }
  RopePosition* positions_of(const LatentToken& token) const {
    return reinterpret_cast<RopePosition*>(token.page() + layout.positions_at);
  }

  // Pages that hold `count` keys of a row's list, from its `first` on. A row that reads all of the past needs no copy.
  std::array<const uint8_t*, kSplitPages> split_pages(int64_t row, int64_t kv_head, int64_t first, int64_t count,
                                                      ThreadMemory& memory) const {
    const LatentToken& token = owner_.tokens_[row];
    const int64_t bytes = layout.head.bytes();
    const auto page_of = [&](int64_t position) { return token.pages[position / kPageTokens] + kv_head * bytes; };
    std::array<const uint8_t*, kSplitPages> pages{};
    if (token.position < first_choosing(indexer_)) {
      for (int64_t key = 0; key < count; key += kPageTokens) pages[key / kPageTokens] = page_of(first + key);
      return pages;
    }
    std::array<int32_t, kSplitKeys> positions;
    owner_.indexer_.list_positions(row, token.position, first, std::span(positions).first(count));
    auto* gathered = memory.pages.get<uint8_t>(kSplitPages * bytes);
    for (int64_t key = 0; key < count; key += indexer_.pool_tokens) {
      uint8_t* page = gathered + key / kPageTokens * bytes;
      copy_tokens(layout.head, page_of(positions[key]), positions[key] % kPageTokens, indexer_.pool_tokens, page,
                  key % kPageTokens);
      pages[key / kPageTokens] = page;
    }
    return pages;
  }

  IndexedAttention& owner_;
  const Kernels& kernels_;
  const AttentionShape& shape_;
  const IndexerShape& indexer_;
  const RowNorm query_norm_;
  const RowNorm key_norm_;
  const RowNorm index_query_norm_;
  const RowNorm index_key_norm_;
  const FloatRows projected_;
};

int64_t IndexedAttention::scratch_bytes(const CacheShape& shape, int64_t step_rows, int threads) {
  int64_t bytes = 0;
  for (const IndexedShape& layer : shape.indexed_layers) {
    const HeadLayout head = IndexedLayout(layer).head;
    const int64_t for_queries = layer.attention.heads * (kCodeStride * kCode + 2 * head.partial_floats() * kFloat);
    bytes = std::max(bytes, Indexer::scratch_bytes(layer.indexer, step_rows, threads) +
                                FloatRows::bytes_for(step_rows, layer.indexer.query_width()) +
                                threads * (kSplitPages * head.bytes() + for_queries));
  }
  return bytes;
}

void IndexedAttention::list_tokens(const Step& step, const CpuCache& cache, int layer) {
  pages_.clear();
  tokens_.clear();
  positions_.clear();
  for (const StepSequence& sequence : step.sequences) {
    for (const int32_t index : pages_of(step, sequence)) pages_.push_back(cache.indexed_page(index, layer));
  }
  uint8_t* const* pages = pages_.data();
  for (const StepSequence& sequence : step.sequences) {
    for (int row = 0; row < sequence.rows; ++row) {
      tokens_.push_back({pages, sequence.position + row});
      positions_.push_back(rope_position(step, sequence, row));
    }
    pages += pages_of(step, sequence).size();
  }
}

void IndexedAttention::run(const Step& step, const FloatRows& projected, const IndexedWeights& weights,
                           const CpuCache& cache, const FloatRows& out) {
  const IndexedShape& shape = cache.shape().indexed_layers[weights.layer];
  const IndexerShape& indexer = shape.indexer;
  const Layer layer(*this, shape, weights, projected);
  ThreadPool& pool = processor_.pool;
  list_tokens(step, cache, weights.layer);
  rope_.prepare(positions_, shape.attention, weights.frequencies, pool);
  const FloatRows queries = FloatRows::in(index_queries_, projected.count, indexer.query_width());
  // Neighbouring tokens share cache lines, so a thread takes a run of them.
  pool.for_each(projected.count, kPanelRows, [&](int64_t row, int) { layer.store(row, queries.row(row)); });

  std::vector<const LatentToken*> closing;
  std::vector<RopePosition> turns;
  for (const LatentToken& token : tokens_) {
    if ((token.position + 1) % indexer.pool_tokens != 0) continue;
    closing.push_back(&token);
    turns.push_back(layer.pool_position(token));
  }
  pool_rope_.prepare(turns, shape.attention, weights.frequencies, pool);
  pool.for_each(std::ssize(closing), kPanelRows, [&](int64_t i, int) { layer.close_pool(*closing[i], i); });

  std::vector<float> ones(indexer.heads, 1);
  indexer_.choose(indexer, {layer.layout.pool_keys_at, layer.layout.pool_lanes}, tokens_, queries,
                  {ones.data(), projected.count, indexer.heads, 0});
  const int64_t kv_heads = shape.attention.kv_heads;
  pool.for_each(projected.count * kv_heads, 1, [&](int64_t item, int thread) {
    layer.attend(item / kv_heads, item % kv_heads, scratch_[thread], out.row(item / kv_heads));
  });
}

}  // namespace lockstep::cpu
