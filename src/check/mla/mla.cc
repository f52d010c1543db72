#include "check/mla/mla.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"

namespace lockstep::check {
namespace oracle {
namespace {

Doubles centred(std::span<const float> in) {
  Doubles values = widen(in);
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  for (double& value : values) value -= mean;
  return values;
}

Doubles pool_key(const Table& keys, const LatentLayer& layer, int pool) {
  const IndexerShape& shape = layer.shape.indexer;
  const int size = shape.head_size;
  Doubles key(size);
  Doubles total(size);
  for (int place = 0; place < shape.pool_tokens; ++place) {
    const auto row = keys.row(pool * shape.pool_tokens + place).last(shape.key_width());
    const Doubles own = rms_normalize(centred(row.first(size)), layer.index_norm, kEpsilon);
    for (int i = 0; i < size; ++i) {
      const double share = std::exp(double{row[size + i]} + layer.pool_bias[place * size + i]);
      key[i] += share * (own[i] + layer.index_bias[i]);
      total[i] += share;
    }
  }
  for (int i = 0; i < size; ++i) key[i] /= total[i];
  return key;
}

}  // namespace

Indexer::Indexer(const Table& keys, const LatentLayer& layer) : shape_(layer.shape.indexer) {
  if (shape_.heads == 0) return;
  for (int pool = 0; pool < keys.rows() / shape_.pool_tokens; ++pool) pool_keys_.push_back(pool_key(keys, layer, pool));
}

Indexer::Matches Indexer::match(std::span<const float> queries, int position) const {
  Matches matches;
  const auto own = queries.last(shape_.query_width());
  for (int pool = 0; pool < (position + 1) / shape_.pool_tokens; ++pool) {
    for (int head = 0; head < shape_.heads; ++head) {
      double product = 0;
      double squares = 0;
      for (int i = 0; i < shape_.head_size; ++i) {
        const double term = own[head * shape_.head_size + i] * pool_keys_[pool][i];
        product += term;
        squares += term * term;
      }
      matches.products.push_back(product);
      matches.spreads.push_back(std::sqrt(squares));
    }
  }
  return matches;
}

std::vector<PoolScore> Indexer::score(const Matches& matches, std::span<const float> keys, double tolerance) const {
  const auto weights = keys.last(shape_.heads);
  std::vector<PoolScore> scores(matches.products.size() / shape_.heads);
  size_t next = 0;
  for (PoolScore& score : scores) {
    for (const double weight : weights) {
      const double product = matches.products[next];
      const double doubt = tolerance * matches.spreads[next++];
      score.value += weight * std::max(product, 0.0);
      if (product > -doubt) score.doubt += weight * doubt * weight * doubt;
    }
    score.doubt = std::sqrt(score.doubt);
  }
  return scores;
}

std::vector<bool> Indexer::choose(std::span<const PoolScore> scores) const {
  std::vector<std::pair<double, size_t>> order;
  for (size_t pool = 0; pool < scores.size(); ++pool) order.emplace_back(-scores[pool].value, pool);
  std::sort(order.begin(), order.end());
  std::vector<bool> is_chosen(scores.size());
  for (int rank = 0; rank < shape_.chosen && rank < std::ssize(order); ++rank) is_chosen[order[rank].second] = true;
  return is_chosen;
}

Table attend_latent(const Table& queries, const Table& absorbed, const Table& keys, const LatentLayer& layer,
                    std::span<const int> positions) {
  const LatentShape& shape = layer.shape;
  const size_t size = shape.latent_size;
  std::vector<Doubles> cached;  // each token's latent and then its shared key
  for (int token = 0; token < keys.rows(); ++token) {
    Doubles& row = cached.emplace_back(rms_normalize(widen(keys.row(token).first(size)), layer.latent_norm, kEpsilon));
    for (const float value : keys.row(token).subspan(size, shape.shared_size)) row.push_back(value);
  }
  const Indexer indexer(keys, layer);
  Table out(static_cast<int>(positions.size()), shape.absorbed_width());
  parallel_for(out.rows(), [&](int64_t index) {
    const auto row = static_cast<int>(index);
    const int position = positions[row];
    std::vector<int> seen(position + 1);
    std::iota(seen.begin(), seen.end(), 0);
    if (shape.indexer.heads > 0) {
      std::vector<bool> is_read =
          indexer.choose(indexer.score(indexer.match(queries.row(row), position), keys.row(position), 0));
      is_read.push_back(true);
      std::erase_if(seen, [&](int token) { return !is_read[token / shape.indexer.pool_tokens]; });
    }
    for (int head = 0; head < shape.heads; ++head) {
      Doubles query = widen(absorbed.row(row).subspan(head * size, size));
      const int first_shared = head * (shape.key_size + shape.shared_size) + shape.key_size;
      for (const float value : queries.row(row).subspan(first_shared, shape.shared_size)) query.push_back(value);
      Doubles scores;
      std::vector<const Doubles*> values;
      for (const int token : seen)
        scores.push_back(shape.score_scale * dot(query, *values.emplace_back(&cached[token])));
      std::ranges::copy(weighted_mean(scores, values, size), out.row(row).subspan(head * size).begin());
    }
  });
  return out;
}

}  // namespace oracle

TestLatent::TestLatent(Backend& backend, Random& random, const LatentShape& shape, int layer)
    : host{.shape = shape,
           .latent_norm = random.uniform_vector(shape.latent_size, 0.5F, 1.5F),
           .index_norm = random.uniform_vector(shape.indexer.head_size, 0.5F, 1.5F),
           .index_bias = random.uniform_vector(shape.indexer.head_size, -0.5F, 0.5F),
           .pool_bias = random.uniform_vector(shape.indexer.pool_tokens * shape.indexer.head_size, -1, 1)} {
  weights = {.layer = layer,
             .latent_norm = {vectors.add(backend, host.latent_norm), kEpsilon},
             .index_norm = {vectors.add(backend, host.index_norm), kEpsilon},
             .index_bias = vectors.add(backend, host.index_bias),
             .pool_bias = vectors.add(backend, host.pool_bias)};
}

}  // namespace lockstep::check
