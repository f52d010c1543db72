#include "backend/cpu/mla/mla.h"

#include <algorithm>
#include <optional>

#include "backend/common/validation.h"

namespace lockstep::cpu {
namespace {

// Enough rows to pay for gathering a KV split.
constexpr int64_t kTileRows = 128;

// A tile's queries for one part of the keys, and one KV split of that part.
struct PartMemory {
  std::array<int16_t, kTileRows * kCodeStride> codes;
  std::array<float, kTileRows> scales;
  std::array<uint8_t, kSplitPages * HeadLayout{kMaxHeadSize}.bytes()> split;
};

// One thread's working memory. The shared key is not normalised, so it has scales apart from the latent's.
struct TileMemory {
  PartMemory latent;
  PartMemory shared;
  std::array<float, kTileRows * kSplitKeys> shared_scores;
};

}  // namespace

class LatentAttention::Layer final : public TileWork {
 public:
  Layer(LatentAttention& owner, const LatentShape& shape, const LatentWeights& weights, const LatentRows& rows)
      : TileWork({LatentLayout(shape).latents.size()}),
        owner_(owner),
        kernels_(owner.processor_.kernels),
        shape_(shape),
        parts_(shape),
        norm_(kernels_, weights.latent_norm, shape.latent_size),
        rows_(rows) {}

  void store(const LatentToken& token, const float* keys) const {
    std::array<float, kMaxHeadSize> values;
    norm_.apply(keys, values.data());
    parts_.latents.write(kernels_, values.data(), HeadCoding::kKeyAndValue, token.page(), token.place());
    if (shape_.shared_size == 0) return;
    std::copy_n(keys + shape_.latent_size, shape_.shared_size, values.begin());
    parts_.shared_keys.write(kernels_, values.data(), HeadCoding::kKey, token.page(), token.place());
  }

  void load_queries(const Tile& tile, int thread) const override {
    TileMemory& memory = memory_of(thread);
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t head = tile.head(i);
      encode_query(rows_.absorbed.row(tile.step_row(i)) + head * shape_.latent_size, shape_.latent_size, i,
                   memory.latent);
      if (shape_.shared_size == 0) continue;
      const float* own = rows_.queries.row(tile.step_row(i)) + head * (shape_.key_size + shape_.shared_size);
      encode_query(own + shape_.key_size, shape_.shared_size, i, memory.shared);
    }
  }

  // Every row of a tile reads a beginning of the last row's list.
  void attend(const Tile& tile, int64_t split, int thread, float* partials) const override {
    TileMemory& memory = memory_of(thread);
    const int64_t first = tile.first_seeing(split);
    const int64_t last = tile.rows - 1;
    std::array<KeyRange, kTileRows> visible;
    for (int64_t i = first; i <= last; ++i) {
      visible[i] = {0, std::min(tokens_read(shape_.indexer, tile.position(i)) - split * kSplitKeys, kSplitKeys)};
    }
    std::array<int32_t, kSplitKeys> listed;
    const std::span positions = std::span(listed).first(visible[last].end);
    owner_.indexer_.list_positions(tile.step_row(last), tile.position(last), split * kSplitKeys, positions);

    const auto gathered = [&](const CodedPart& part, bool as_values, PartMemory& into) {
      part.gather(&owner_.pages_[tile.first_page], positions, as_values, into.split.data());
      SplitWork work{.layout = {part.size()},
                     .following = into.split.data(),
                     .queries = &into.codes[first * kCodeStride],
                     .query_scales = &into.scales[first],
                     .visible = &visible[first],
                     .rows = tile.rows - first};
      for (int64_t page = 0; page < kSplitPages; ++page) work.pages[page] = &into.split[page * work.layout.bytes()];
      return work;
    };
    const bool has_shared = shape_.shared_size > 0;
    if (has_shared)
      kernels_.score_split(gathered(parts_.shared_keys, false, memory.shared), memory.shared_scores.data());
    SplitWork work = gathered(parts_.latents, true, memory.latent);
    work.partials = partials + first * layout.partial_floats();
    work.score_terms = has_shared ? memory.shared_scores.data() : nullptr;
    kernels_.attend_split(work);
  }

  void finish(const Tile& tile, const float* merged) const override {
    for (int64_t i = 0; i < tile.rows; ++i, merged += layout.partial_floats()) {
      divide_by_weights(merged, shape_.latent_size,
                        rows_.out.row(tile.step_row(i)) + tile.head(i) * shape_.latent_size);
    }
  }

 private:
  TileMemory& memory_of(int thread) const { return *owner_.scratch_[thread].get<TileMemory>(1); }

  void encode_query(const float* query, int64_t count, int64_t i, PartMemory& memory) const {
    const int64_t size = round_up(count, kPanelRows);
    std::array<float, kMaxHeadSize> values;
    std::fill(std::copy_n(query, count, values.data()), values.data() + size, 0.0F);
    memory.scales[i] = shape_.score_scale *
                       kernels_.encode_head(values.data(), size, HeadCoding::kQuery, &memory.codes[i * kCodeStride]);
  }

  LatentAttention& owner_;
  const Kernels& kernels_;
  const LatentShape& shape_;
  const LatentLayout parts_;
  const RowNorm norm_;
  const LatentRows rows_;
};

int64_t LatentAttention::scratch_bytes(const CacheShape& shape, int64_t step_rows, int threads) {
  int64_t bytes = 0;
  for (const LatentShape& layer : shape.latent_layers) {
    const HeadLayout layout{LatentLayout(layer).latents.size()};
    bytes =
        std::max(bytes, threads * int64_t{sizeof(TileMemory)} + TileRunner::scratch_bytes(threads, kTileRows, layout) +
                            Indexer::scratch_bytes(layer.indexer, step_rows, threads));
  }
  return bytes;
}

// Later rows cost more, so they go first. A token that chooses what it reads shares a tile with no other.
void LatentAttention::add_tiles(const StepSequence& sequence, int64_t first_page, const LatentShape& shape) {
  for (int64_t end = int64_t{sequence.rows} * shape.heads; end > 0; end = tiles_.back().first_row) {
    const int64_t token = (end - 1) / shape.heads;
    const int64_t position = sequence.position + token;
    const int64_t first =
        std::max(end - kTileRows, position >= first_choosing(shape.indexer) ? token * shape.heads : 0);
    tiles_.push_back({.sequence = &sequence,
                      .first_page = first_page,
                      .group = shape.heads,
                      .first_row = first,
                      .rows = end - first,
                      .end_split = ceil_div(tokens_read(shape.indexer, position), kSplitKeys)});
  }
}

void LatentAttention::plan(const Step& step, const CpuCache& cache, int layer) {
  pages_.clear();
  tokens_.clear();
  tiles_.clear();
  for (const StepSequence& sequence : step.sequences) {
    add_tiles(sequence, std::ssize(pages_), cache.shape().latent_layers[layer]);
    for (const int32_t index : pages_of(step, sequence)) pages_.push_back(cache.latent_page(index, layer));
  }
  uint8_t* const* pages = pages_.data();
  for (const StepSequence& sequence : step.sequences) {
    for (int row = 0; row < sequence.rows; ++row) tokens_.push_back({pages, sequence.position + row});
    pages += pages_of(step, sequence).size();
  }
}

void LatentAttention::run(const Step& step, const LatentRows& rows, const LatentWeights& weights,
                          const CpuCache& cache) {
  const LatentShape& shape = cache.shape().latent_layers[weights.layer];
  const Layer layer(*this, shape, weights, rows);
  std::optional<IndexWriter> index;
  if (shape.indexer.heads > 0) index.emplace(processor_.kernels, shape, weights);
  plan(step, cache, weights.layer);

  ThreadPool& pool = processor_.pool;
  const int64_t grain = row_grain(rows.keys.width);
  pool.for_each(std::ssize(tokens_), grain, [&](int64_t row, int) {
    layer.store(tokens_[row], rows.keys.row(row));
    if (index) index->write(tokens_[row], rows.keys.row(row) + shape.latent_size + shape.shared_size);
  });
  if (index) pool.for_each(std::ssize(tokens_), grain, [&](int64_t row, int) { index->close_pool(tokens_[row]); });
  const LatentLayout layout(shape);
  indexer_.choose(shape.indexer, {layout.pool_keys_at(), layout.pool_lanes}, tokens_, rows.queries, rows.keys);
  runner_.run(tiles_, layer);
}

}  // namespace lockstep::cpu
