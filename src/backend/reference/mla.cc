#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/layers.h"
#include "base/parallel.h"

namespace lockstep::reference {
namespace {

void layer_normalize(Floats values, const Norm& norm, ConstFloats bias) {
  const float mean = std::accumulate(values.begin(), values.end(), 0.0F) / static_cast<float>(values.size());
  for (float& value : values) value -= mean;
  rms_normalize(values, norm);
  add_scaled(values, 1, bias);
}

// One sequence's rows of keys in one layer.
class LatentHistory {
 public:
  LatentHistory(const StepSequence& sequence, const Step& step, HostCache& cache, const LatentWeights& weights)
      : shape_(cache.shape().latent_layers[weights.layer]),
        weights_(weights),
        pages_(cache.latent_pages(sequence, step, weights.layer)) {}

  Floats token(int position) const {
    return run(pages_[position / kPageTokens], position % kPageTokens, shape_.key_width());
  }
  Floats latent(int position) const { return token(position).first(shape_.latent_size); }
  Floats shared(int position) const { return token(position).subspan(shape_.latent_size, shape_.shared_size); }
  Floats indexed(int position) const { return token(position).last(shape_.indexer.key_width()); }

  void write(int position, ConstFloats keys) const {
    std::ranges::copy(keys, token(position).begin());
    rms_normalize(latent(position), weights_.latent_norm);
    if (shape_.indexer.heads == 0) return;
    layer_normalize(indexed(position).first(shape_.indexer.head_size), weights_.index_norm,
                    values_of(weights_.index_bias));
  }

  // The keys of the complete pools among the first `tokens`.
  Table pool_keys(int tokens) const {
    const int size = shape_.indexer.head_size;
    const int span = shape_.indexer.pool_tokens;
    Table pools(tokens / span, size);
    std::vector<float> shares(span);
    for (int pool = 0; pool < pools.rows(); ++pool) {
      for (int channel = 0; channel < size; ++channel) {
        for (int i = 0; i < span; ++i) {
          shares[i] = indexed(pool * span + i)[size + channel] + values_of(weights_.pool_bias)[i * size + channel];
        }
        softmax(shares);
        for (int i = 0; i < span; ++i) pools.row(pool)[channel] += shares[i] * indexed(pool * span + i)[channel];
      }
    }
    return pools;
  }

 private:
  const LatentShape& shape_;
  const LatentWeights& weights_;
  std::vector<Floats> pages_;
};

// The positions that the token at `position` reads, in order.
std::vector<int> choose_tokens(const IndexerShape& shape, const Table& pool_keys, ConstFloats queries,
                               ConstFloats head_weights, int position) {
  std::vector<int> tokens(position + 1);
  std::iota(tokens.begin(), tokens.end(), 0);
  const int pools = shape.heads == 0 ? 0 : (position + 1) / shape.pool_tokens;
  if (pools <= shape.chosen) return tokens;
  // The factor that all scores share changes no choice.
  std::vector<float> scores(pools);
  for (int pool = 0; pool < pools; ++pool) {
    for (int head = 0; head < shape.heads; ++head) {
      scores[pool] +=
          head_weights[head] * std::max(dot(run(queries, head, shape.head_size), pool_keys.row(pool)), 0.0F);
    }
    if (std::isnan(scores[pool])) scores[pool] = -INFINITY;
  }
  std::vector<int> order(tokens.begin(), tokens.begin() + pools);
  std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
  std::vector<bool> is_dropped(pools + 1);
  for (const int pool : std::span(order).subspan(shape.chosen)) is_dropped[pool] = true;
  std::erase_if(tokens, [&](int token) { return is_dropped[token / shape.pool_tokens]; });
  return tokens;
}

}  // namespace

Table attend_latent(const Table& queries, const Table& absorbed, const Table& keys, const LatentWeights& weights,
                    const Step& step, HostCache& cache, int threads) {
  const LatentShape& shape = cache.shape().latent_layers.at(weights.layer);
  const IndexerShape& indexer = shape.indexer;
  check_width(queries, shape.query_width());
  check_width(absorbed, shape.absorbed_width());
  check_width(keys, shape.key_width());
  Table out(queries.rows(), shape.absorbed_width());
  for (const StepSequence& sequence : step.sequences) {
    const int end = sequence.position + sequence.rows;
    const LatentHistory history(sequence, step, cache, weights);
    for (int i = 0; i < sequence.rows; ++i) history.write(sequence.position + i, keys.row(sequence.first_row + i));
    const Table pool_keys = indexer.heads > 0 ? history.pool_keys(end) : Table(0, 1);
    const auto attend_row = [&](int64_t i) {
      const int row = sequence.first_row + static_cast<int>(i);
      const std::vector<int> seen =
          choose_tokens(indexer, pool_keys, queries.row(row).last(indexer.query_width()),
                        keys.row(row).last(indexer.heads), sequence.position + static_cast<int>(i));
      for (int head = 0; head < shape.heads; ++head) {
        const ConstFloats query = run(absorbed.row(row), head, shape.latent_size);
        const ConstFloats shared =
            run(queries.row(row), head, shape.key_size + shape.shared_size).last(shape.shared_size);
        std::vector<float> scores(seen.size());
        for (size_t j = 0; j < seen.size(); ++j) {
          scores[j] = (dot(query, history.latent(seen[j])) + dot(shared, history.shared(seen[j]))) * shape.score_scale;
        }
        softmax(scores);
        const Floats result = run(out.row(row), head, shape.latent_size);
        for (size_t j = 0; j < seen.size(); ++j) add_scaled(result, scores[j], history.latent(seen[j]));
      }
    };
    parallel_for(sequence.rows, attend_row, threads_for(int64_t{sequence.rows} * end * out.width, threads));
  }
  return out;
}

}  // namespace lockstep::reference
