#include "backend/cpu/mla/indexer.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "backend/cpu/simd/scalar_math.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kRunPages = 8;       // that a thread scores for one row at a time
constexpr int64_t kRowsPerThread = 4;  // whose scores are held at once
// What the workspace assumes of the context, since it is sized before that is known.
constexpr int64_t kLongContext = int64_t{1} << 18;

}  // namespace

int64_t first_choosing(const IndexerShape& shape) {
  if (shape.heads == 0) return std::numeric_limits<int32_t>::max();
  return (int64_t{shape.chosen} + 1) * shape.pool_tokens - 1;
}

int64_t tokens_read(const IndexerShape& shape, int64_t position) {
  if (position < first_choosing(shape)) return position + 1;
  return int64_t{shape.chosen} * shape.pool_tokens + (position + 1) % shape.pool_tokens;
}

IndexWriter::IndexWriter(const Kernels& kernels, const LatentShape& shape, const LatentWeights& weights)
    : kernels_(kernels),
      layout_(shape),
      size_(shape.indexer.head_size),
      pool_tokens_(shape.indexer.pool_tokens),
      norm_(kernels, weights.index_norm, size_),
      bias_(CpuVector::values(weights.index_bias, size_, "the bias of the indexer's norm")),
      pool_bias_(CpuVector::values(weights.pool_bias, pool_tokens_ * size_, "the pool bias")) {}

void IndexWriter::write(const LatentToken& token, const float* keys) const {
  std::array<float, kMaxHeadSize> values;
  const float mean = std::accumulate(keys, keys + size_, 0.0F) / static_cast<float>(size_);
  std::transform(keys, keys + size_, values.begin(), [mean](float key) { return key - mean; });
  norm_.apply(values.data(), values.data());
  for (int64_t i = 0; i < size_; ++i) values[i] += bias_[i];
  layout_.index_keys.write(kernels_, values.data(), HeadCoding::kValue, token.page(), token.place());
  std::copy_n(keys + size_, size_, values.begin());
  layout_.index_gates.write(kernels_, values.data(), HeadCoding::kValue, token.page(), token.place());
}

void IndexWriter::close_pool(const LatentToken& token) const {
  if ((token.position + 1) % pool_tokens_ != 0) return;
  uint8_t* page = token.page();
  const int64_t first = token.place() + 1 - pool_tokens_;
  float* pooled = reinterpret_cast<float*>(page + layout_.pool_keys_at()) + first / pool_tokens_;
  std::array<float, kPageTokens> shares;
  for (int64_t channel = 0; channel < size_; ++channel) {
    const auto stored = [&](const CodedPart& part, int64_t i) {
      return static_cast<float>(part.codes(page, first + i)[channel]) * part.scale(page, first + i);
    };
    for (int64_t i = 0; i < pool_tokens_; ++i)
      shares[i] = stored(layout_.index_gates, i) + pool_bias_[i * size_ + channel];
    softmax(std::span(shares).first(pool_tokens_));
    float sum = 0;
    for (int64_t i = 0; i < pool_tokens_; ++i) sum += shares[i] * stored(layout_.index_keys, i);
    pooled[channel * layout_.pool_lanes] = sum;
  }
}

int64_t Indexer::scratch_bytes(const IndexerShape& shape, int64_t step_rows, int threads) {
  if (shape.heads == 0) return 0;
  return step_rows * shape.chosen * int64_t{sizeof(int32_t)} +
         FloatRows::bytes_for((kRowsPerThread + 1) * threads, kLongContext / shape.pool_tokens);
}

void Indexer::score(PoolKeys pool_keys, const LatentToken& token, const PoolScoring& scoring, int64_t run,
                    float* scores) const {
  const int64_t page_pools = kPageTokens / shape_.pool_tokens;
  const int64_t pools = complete_pools(shape_, token.position);
  std::array<float, kPageTokens> lanes;
  for (int64_t page = run * kRunPages; page < std::min((run + 1) * kRunPages, ceil_div(pools, page_pools)); ++page) {
    const auto* keys = reinterpret_cast<const float*>(token.pages[page] + pool_keys.at);
    processor_.kernels.score_pools(scoring, keys, lanes.data());
    for (int64_t i = 0; i < std::min(page_pools, pools - page * page_pools); ++i) {
      scores[page * page_pools + i] = std::isnan(lanes[i]) ? -INFINITY : lanes[i];
    }
  }
}

// Finds the lowest score that is kept. The earliest pools with that very score take the places that remain.
void Indexer::keep_best(std::span<const float> scores, int thread, int32_t* pools) {
  const std::span order(scratch_[thread].get<float>(std::ssize(scores)), scores.size());
  std::ranges::copy(scores, order.begin());
  const auto last = order.begin() + shape_.chosen - 1;
  std::nth_element(order.begin(), last, order.end(), std::greater());
  const float lowest = *last;
  int64_t ties = std::count(order.begin(), last + 1, lowest);
  for (int32_t pool = 0; pool < std::ssize(scores); ++pool) {
    if (scores[pool] > lowest || (scores[pool] == lowest && ties-- > 0)) *pools++ = pool;
  }
}

void Indexer::choose(const IndexerShape& shape, PoolKeys pool_keys, std::span<const LatentToken> tokens,
                     const FloatRows& queries, const FloatRows& keys) {
  shape_ = shape;
  choosing_rows_.clear();
  int64_t latest = 0;
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    if (tokens[row].position >= first_choosing(shape_)) choosing_rows_.push_back(row);
    latest = std::max(latest, tokens[row].position);
  }
  if (choosing_rows_.empty()) return;
  chosen_.resize(tokens.size() * shape_.chosen);

  ThreadPool& pool = processor_.pool;
  const int64_t runs = latest / (kRunPages * kPageTokens) + 1;
  for (std::span<const int64_t> rest = choosing_rows_; !rest.empty();) {
    const int64_t count = std::min(std::ssize(rest), kRowsPerThread * pool.threads());
    const FloatRows scores = FloatRows::in(scores_, count, complete_pools(shape_, latest));
    // Rows vary fastest, so a run of keys is read from memory once.
    pool.for_each(runs * count, 1, [&](int64_t item, int) {
      const int64_t row = rest[item % count];
      const PoolScoring scoring{.queries = queries.row(row) + queries.width - shape_.query_width(),
                                .head_weights = keys.row(row) + keys.width - shape_.heads,
                                .heads = shape_.heads,
                                .size = shape_.head_size,
                                .lanes = pool_keys.lanes};
      score(pool_keys, tokens[row], scoring, item / count, scores.row(item % count));
    });
    pool.for_each(count, 1, [&](int64_t i, int thread) {
      const auto pools = static_cast<size_t>(complete_pools(shape_, tokens[rest[i]].position));
      keep_best({scores.row(i), pools}, thread, &chosen_[rest[i] * shape_.chosen]);
    });
    rest = rest.subspan(count);
  }
}

void Indexer::list_positions(int64_t row, int64_t position, int64_t first, std::span<int32_t> positions) const {
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(first));
  if (position < first_choosing(shape_)) return;
  const auto open_pool = static_cast<int32_t>(complete_pools(shape_, position));
  for (int32_t& entry : positions) {
    const int32_t rank = entry / shape_.pool_tokens;
    const int32_t pool = rank < shape_.chosen ? chosen_[row * shape_.chosen + rank] : open_pool;
    entry += (pool - rank) * shape_.pool_tokens;
  }
}

}  // namespace lockstep::cpu
