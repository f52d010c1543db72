#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "check/attention/attention.h"
#include "check/harness/sequence_rules.h"

namespace lockstep::check {
namespace {

using oracle::Doubles;

struct IndexedCase {
  IndexedShape shape;
  int length = 0;
  int layers = 1;
  bool has_positions = false;
  bool across_variants = false;
};

// A random layer, on the host and on a back end.
class TestIndexed {
 public:
  TestIndexed(Tester& tester, const IndexedCase& setup, int layer)
      : shape_(setup.shape),
        dense_(tester.backend, tester.random, shape_.attention, true, layer),
        query_norm_(tester.make_norm(shape_.indexer.head_size)),
        key_norm_(tester.make_norm(shape_.indexer.head_size)) {
    if (setup.has_positions) dense_.host.rope_position = scattered_position;
    weights = {layer,
               dense_.weights.query_norm,
               dense_.weights.key_norm,
               query_norm_.norm(),
               key_norm_.norm(),
               dense_.weights.frequencies};
  }

  // Rounding may flip a near tie, so a row's queries are drawn again until its choice is beyond doubt.
  Table make_input(Random& random, int length) const {
    Table rows = random.normal_table(length, shape_.projected_width(), 3);
    const std::vector<Doubles> keys = pool_keys(rows);
    const uint64_t seed = random.bits();
    parallel_for(length, [&](int64_t position) {
      Random own(seed + position);
      while (choose(rows, keys, static_cast<int>(position)).empty()) {
        std::ranges::copy(own.normal_table(1, shape_.indexer.query_width(), 3).values,
                          rows.row(position).begin() + shape_.attention.projected_width());
      }
    });
    return rows;
  }

  Table expected(const Table& rows, std::span<const int> positions) const {
    const std::vector<Doubles> pools = pool_keys(rows);
    const oracle::AttentionLayer& layer = dense_.host;
    const AttentionShape& shape = layer.shape;
    const size_t size = shape.head_size;
    Table out(static_cast<int>(positions.size()), shape.output_width());
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      std::vector<Doubles> keys;
      std::vector<Doubles> values;
      for (int position = 0; position < rows.rows(); ++position) {
        const auto own = rows.row(position).subspan(shape.query_width() + kv_head * size);
        keys.push_back(oracle::rotated_head(own.first(size), layer.key_norm, layer, position));
        values.push_back(oracle::widen(own.subspan(shape.kv_heads * size, size)));
      }
      parallel_for(out.rows(), [&](int64_t row) {
        const std::vector<int> read = choose(rows, pools, positions[row]);
        const int group = shape.heads / shape.kv_heads;
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
          const auto inputs = rows.row(positions[row]).subspan(head * size * (shape.gated ? 2 : 1));
          const Doubles query = oracle::rotated_head(inputs.first(size), layer.query_norm, layer, positions[row]);
          Doubles scores;
          std::vector<const Doubles*> seen;
          for (const int position : read) {
            scores.push_back(oracle::dot(query, keys[position]) * shape.score_scale);
            seen.push_back(&values[position]);
          }
          const Doubles mean = oracle::weighted_mean(scores, seen, size);
          for (size_t i = 0; i < size; ++i) {
            out.row(row)[head * size + i] =
                static_cast<float>(mean[i] * (shape.gated ? oracle::sigmoid(inputs[size + i]) : 1));
          }
        }
      });
    }
    return out;
  }

  IndexedWeights weights;

 private:
  std::vector<Doubles> pool_keys(const Table& rows) const {
    const IndexerShape& indexer = shape_.indexer;
    std::vector<Doubles> keys;
    for (int first = 0; first + indexer.pool_tokens <= rows.rows(); first += indexer.pool_tokens) {
      std::vector<float> mean(indexer.head_size);
      for (int i = 0; i < indexer.pool_tokens * indexer.head_size; ++i) {
        mean[i % indexer.head_size] +=
            rows.row(first + i / indexer.head_size).last(indexer.head_size)[i % indexer.head_size] /
            static_cast<float>(indexer.pool_tokens);
      }
      keys.push_back(oracle::rotated_head(mean, key_norm_.values, dense_.host, first));
    }
    return keys;
  }

  // The positions that a row reads, or none if rounding could change them.
  std::vector<int> choose(const Table& rows, const std::vector<Doubles>& keys, int position) const {
    const IndexerShape& indexer = shape_.indexer;
    const int complete = (position + 1) / indexer.pool_tokens;
    // Of each head's product. Their errors are independent, so many add up to less than their number.
    const double doubt = 0.006 * std::sqrt(indexer.head_size / std::max(indexer.heads / 4.0, 1.0));
    Doubles least(complete);
    Doubles most(complete);
    for (int head = 0; complete > indexer.chosen && head < indexer.heads; ++head) {
      const auto raw =
          rows.row(position).subspan(shape_.attention.projected_width() + head * indexer.head_size, indexer.head_size);
      const Doubles query = oracle::rotated_head(raw, query_norm_.values, dense_.host, position);
      for (int pool = 0; pool < complete; ++pool) {
        const double product = oracle::dot(query, keys[pool]);
        least[pool] += std::max(product - doubt, 0.0);
        most[pool] += std::max(product + doubt, 0.0);
      }
    }
    std::vector<int> pools(complete);
    std::iota(pools.begin(), pools.end(), 0);
    std::ranges::stable_sort(pools, [&](int left, int right) { return least[left] > least[right]; });
    const int chosen = std::min(complete, indexer.chosen);
    // Pools that surely score 0 tie, and lose to every earlier one.
    for (int other = chosen; other < complete; ++other) {
      if (most[pools[other]] > 0 && most[pools[other]] >= least[pools[chosen - 1]]) return {};
    }
    pools.resize(chosen);
    std::ranges::sort(pools);
    pools.push_back(complete);
    std::vector<int> read;
    for (const int pool : pools) {
      const int end = std::min((pool + 1) * indexer.pool_tokens, position + 1);
      for (int token = pool * indexer.pool_tokens; token < end; ++token) read.push_back(token);
    }
    return read;
  }

  IndexedShape shape_;
  TestAttention dense_;
  NormWeights query_norm_;
  NormWeights key_norm_;
};

void check_indexed(Tester& tester, IndexedCase setup) {
  AttentionShape& attention = setup.shape.attention;
  attention.score_scale = 1.4F / std::sqrt(static_cast<float>(attention.head_size));
  std::vector<TestIndexed> layers;
  layers.reserve(setup.layers);
  for (int layer = 0; layer < setup.layers; ++layer) layers.emplace_back(tester, setup, layer);
  const TestIndexed& tested = layers[layers.size() / 2];
  const auto run_layer = [&](Operations& ops, size_t layer, const SequenceInputs& in, Cache& cache, Rows& out) {
    ops.attend_indexed(*in[0], layers[layer].weights, cache, out);
  };
  const IndexerShape& indexer = setup.shape.indexer;
  SequenceOperation operation{
      .cache_shape = {.indexed_layers = std::vector(layers.size(), setup.shape)},
      .output_width = attention.output_width(),
      .length = setup.length,
      .limit = tester.precision.attention(KvType::k16Bit),
      .make_input = [&](int length) { return tested.make_input(tester.random, length); },
      .run_layer = run_layer,
      .expected = [&](const Table& in, std::span<const int> at) { return tested.expected(in, at); },
      .edges = {(indexer.chosen + 1) * indexer.pool_tokens - 1}};
  if (setup.has_positions) operation.rope_position = scattered_position;
  check_sequence_rules(tester, operation);
}

}  // namespace

void add_indexed_attention_cases(Cases& cases, bool is_full) {
  std::vector<IndexedCase> setups = {
      {.shape = {{.heads = 4, .kv_heads = 2, .head_size = 64, .rotary_size = 32, .gated = true, .spatial_pairs = 12},
                 {4, 128, 4, 20}},
       .length = 300,
       .layers = 2,
       .has_positions = true,
       .across_variants = true},
      {.shape = {{.heads = 3, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true}, {9, 256, 4, 12}},
       .length = 150}};
  if (is_full) {
    setups.push_back(
        {.shape = {{.heads = 20, .kv_heads = 1, .head_size = 128, .rotary_size = 64}, {4, 64, 4, 70}}, .length = 1200});
    setups.push_back(
        {.shape = {{.heads = 24, .kv_heads = 2, .head_size = 256, .rotary_size = 64, .gated = true}, {4, 128, 4, 512}},
         .length = 2150});
  }
  for (const IndexedCase& setup : setups) {
    const auto& [attention, indexer] = setup.shape;
    cases.push_back({.name = fmt::format("indexed attention {}/{}x{}, {} pools by {}x{}, {} tokens", attention.heads,
                                         attention.kv_heads, attention.head_size, indexer.chosen, indexer.heads,
                                         indexer.head_size, setup.length),
                     .body = [setup](Tester& tester) { check_indexed(tester, setup); },
                     .across_variants = setup.across_variants});
  }
}

}  // namespace lockstep::check
