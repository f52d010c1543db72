#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/layers.h"
#include "base/parallel.h"

namespace lockstep::reference {
namespace {

// One sequence in one layer.
class IndexedHistory {
 public:
  IndexedHistory(const StepSequence& sequence, const Step& step, HostCache& cache, const IndexedWeights& weights)
      : shape_(cache.shape().indexed_layers[weights.layer]),
        weights_(weights),
        frequencies_(shape_.attention.rotary_size > 0 ? values_of(weights.frequencies) : ConstFloats()),
        pages_(cache.indexed_pages(sequence, step, weights.layer)) {}

  void write(int position, ConstFloats projected, const RopePosition& turns) const {
    const AttentionShape& attention = shape_.attention;
    std::copy_n(&projected[attention.query_width()], heads_width(), token(position).begin());
    for (int head = 0; head < attention.kv_heads; ++head) turn(key(position, head), weights_.key_norm, turns);
    std::ranges::copy(projected.last(shape_.indexer.head_size), index_key(position).begin());
    std::ranges::copy(turns, token(position).last(turns.size()).begin());
  }

  void attend(int position, ConstFloats projected, const RopePosition& turns, const Table& pool_keys,
              Floats out) const {
    const AttentionShape& attention = shape_.attention;
    const std::vector<int> read = choose(position, projected, turns, pool_keys);
    for (int head = 0; head < attention.heads; ++head) {
      const int kv_head = head / (attention.heads / attention.kv_heads);
      const ConstFloats inputs = run(projected, head, attention.query_width() / attention.heads);
      std::vector<float> query(inputs.begin(), inputs.begin() + attention.head_size);
      turn(query, weights_.query_norm, turns);
      std::vector<float> scores(read.size());
      for (size_t i = 0; i < read.size(); ++i) scores[i] = dot(query, key(read[i], kv_head)) * attention.score_scale;
      softmax(scores);
      const Floats result = run(out, head, attention.head_size);
      for (size_t i = 0; i < read.size(); ++i)
        add_scaled(result, scores[i], key(read[i], attention.kv_heads + kv_head));
      for (int i = 0; attention.gated && i < attention.head_size; ++i)
        result[i] *= sigmoid(inputs[attention.head_size + i]);
    }
  }

  Table pool_keys(int tokens) const {
    const int pool_tokens = shape_.indexer.pool_tokens;
    Table keys(tokens / pool_tokens, shape_.indexer.head_size);
    for (int pool = 0; pool < keys.rows(); ++pool) {
      for (int i = 0; i < pool_tokens; ++i) {
        add_scaled(keys.row(pool), 1 / static_cast<float>(pool_tokens), index_key(pool * pool_tokens + i));
      }
      RopePosition turns;
      std::ranges::transform(token(pool * pool_tokens).last(turns.size()), turns.begin(),
                             [](float turn) { return static_cast<int32_t>(turn); });
      turn(keys.row(pool), weights_.index_key_norm, turns);
    }
    return keys;
  }

 private:
  int heads_width() const { return 2 * shape_.attention.kv_heads * shape_.attention.head_size; }
  Floats token(int position) const {
    return run(pages_[position / kPageTokens], position % kPageTokens, indexed_token_values(shape_));
  }
  Floats key(int position, int head) const { return run(token(position), head, shape_.attention.head_size); }
  Floats index_key(int position) const { return token(position).subspan(heads_width(), shape_.indexer.head_size); }
  void turn(Floats head, const Norm& norm, const RopePosition& turns) const {
    normalize_and_rotate(head, norm, shape_.attention, frequencies_, turns);
  }

  // The positions that a token reads, in order.
  std::vector<int> choose(int position, ConstFloats projected, const RopePosition& turns,
                          const Table& pool_keys) const {
    const IndexerShape& indexer = shape_.indexer;
    std::vector<float> scores((position + 1) / indexer.pool_tokens);
    for (int head = 0; head < indexer.heads; ++head) {
      const ConstFloats raw = run(projected.subspan(shape_.attention.projected_width()), head, indexer.head_size);
      std::vector<float> query(raw.begin(), raw.end());
      turn(query, weights_.index_query_norm, turns);
      for (size_t pool = 0; pool < scores.size(); ++pool)
        scores[pool] += std::fmax(dot(query, pool_keys.row(pool)), 0.0F);
    }
    std::vector<int> pools(scores.size());
    std::iota(pools.begin(), pools.end(), 0);
    std::ranges::stable_sort(pools, [&](int left, int right) { return scores[left] > scores[right]; });
    pools.resize(std::min<size_t>(pools.size(), indexer.chosen));
    std::ranges::sort(pools);
    pools.push_back(static_cast<int>(scores.size()));
    std::vector<int> positions;
    for (const int pool : pools) {
      const int end = std::min((pool + 1) * indexer.pool_tokens, position + 1);
      for (int read = pool * indexer.pool_tokens; read < end; ++read) positions.push_back(read);
    }
    return positions;
  }

  const IndexedShape& shape_;
  const IndexedWeights& weights_;
  ConstFloats frequencies_;
  std::vector<Floats> pages_;
};

}  // namespace

Table attend_indexed(const Table& projected, const IndexedWeights& weights, const Step& step, HostCache& cache,
                     int threads) {
  const IndexedShape& shape = cache.shape().indexed_layers.at(weights.layer);
  check_width(projected, shape.projected_width());
  Table out(projected.rows(), shape.attention.output_width());
  for (const StepSequence& sequence : step.sequences) {
    const IndexedHistory history(sequence, step, cache, weights);
    for (int i = 0; i < sequence.rows; ++i) {
      history.write(sequence.position + i, projected.row(sequence.first_row + i), rope_position(step, sequence, i));
    }
    const Table pool_keys = history.pool_keys(sequence.position + sequence.rows);
    const auto attend_row = [&](int64_t task) {
      const int i = static_cast<int>(task);
      history.attend(sequence.position + i, projected.row(sequence.first_row + i), rope_position(step, sequence, i),
                     pool_keys, out.row(sequence.first_row + i));
    };
    const int64_t operations = int64_t{sequence.rows} * (sequence.position + sequence.rows) * out.width;
    parallel_for(sequence.rows, attend_row, threads_for(operations, threads));
  }
  return out;
}

}  // namespace lockstep::reference
