#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "check/harness/sequence_rules.h"
#include "check/mla/mla.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

// Six times the error that keys in BF16 give the indexer's dot products.
constexpr double kSettledTolerance = 1e-2;

struct LatentCase {
  LatentShape shape;
  int length = 0;
  int layers = 1;
  bool across_variants = false;
  float score_deviation = 1.4F;  // leaves many keys a say, and some a large one
};

LatentShape dense_shape(int heads, int key_size = 64) {
  return {.heads = heads, .latent_size = 512, .key_size = key_size, .shared_size = 64, .value_size = 64};
}

LatentShape sparse_shape(int heads, int index_heads, int chosen, int shared_size = 0) {
  return {.heads = heads,
          .latent_size = 512,
          .key_size = 64,
          .shared_size = shared_size,
          .value_size = 64,
          .indexer = {index_heads, 128, 4, chosen}};
}

int first_sparse_position(const IndexerShape& shape) { return (shape.chosen + 1) * shape.pool_tokens - 1; }

// Whether every score within its doubt leads to the same choice.
bool is_settled(std::span<const oracle::PoolScore> scores, const std::vector<bool>& is_chosen) {
  std::pair<double, int> worst_chosen = {INFINITY, 0};
  std::pair<double, int> best_other = {-INFINITY, 0};
  for (int pool = 0; pool < std::ssize(scores); ++pool) {
    if (is_chosen[pool]) {
      worst_chosen = std::min(worst_chosen, {scores[pool].value - scores[pool].doubt, -pool});
    } else {
      best_other = std::max(best_other, {scores[pool].value + scores[pool].doubt, -pool});
    }
  }
  return worst_chosen > best_other;
}

// A near tie may fall either way, so a token that has one gets other weights for the indexer's heads. Exact ties stay.
struct SettledInputs {
  SettledInputs(Random& random, const oracle::LatentLayer& layer, int length)
      : queries(random.normal_table(length, layer.shape.query_width())),
        absorbed(random.normal_table(length, layer.shape.absorbed_width())),
        keys(random.normal_table(length, layer.shape.key_width())) {
    const LatentShape& shape = layer.shape;
    for (int position = 0; position < length; ++position) {
      const int exponent = random.below(7) - 3;
      for (float& value : keys.row(position).first(shape.latent_size)) value = std::ldexp(value, exponent);
    }
    if (shape.indexer.heads == 0) return;
    const oracle::Indexer indexer(keys, layer);
    for (int position = first_sparse_position(shape.indexer); position < length; ++position) {
      while (!settle(random, indexer, shape.indexer, position)) {
        for (float& value : queries.row(position)) value = round_to_bf16(random.normal());
      }
    }
  }

  bool settle(Random& random, const oracle::Indexer& indexer, const IndexerShape& shape, int position) {
    const oracle::Indexer::Matches matches = indexer.match(queries.row(position), position);
    for (int attempt = 0; attempt < 100; ++attempt) {
      const std::vector<oracle::PoolScore> scores = indexer.score(matches, keys.row(position), kSettledTolerance);
      if (is_settled(scores, indexer.choose(scores))) return true;
      for (float& value : keys.row(position).last(shape.heads)) value = round_to_bf16(random.normal());
    }
    return false;
  }

  Table side_by_side() const { return queries.beside(absorbed).beside(keys); }

  Table queries;
  Table absorbed;
  Table keys;
};

Table rows_before(const Table& all, int end, int rows) {
  Table part(0, all.width);
  for (int row = end - rows; row < end; ++row) part.append(all.row(row));
  return part;
}

void check_latent(Tester& tester, LatentCase setup) {
  LatentShape& shape = setup.shape;
  shape.score_scale = setup.score_deviation / std::sqrt(static_cast<float>(shape.latent_size + shape.shared_size));
  std::vector<TestLatent> layers;
  for (int i = 0; i < setup.layers; ++i) layers.emplace_back(tester.backend, tester.random, shape, i);
  const TestLatent& tested = layers[layers.size() / 2];
  const auto run_layer = [&](Operations& ops, size_t layer, const SequenceInputs& in, Cache& cache, Rows& out) {
    ops.attend_latent(*in[0], *in[1], *in[2], layers[layer].weights, cache, out);
  };
  const auto expected = [&](const Table& input, std::span<const int> positions) {
    const Table asking = input.gather(positions);
    return oracle::attend_latent(
        asking.columns(0, shape.query_width()), asking.columns(shape.query_width(), shape.absorbed_width()),
        input.columns(input.width - shape.key_width(), shape.key_width()), tested.host, positions);
  };
  check_sequence_rules(
      tester,
      {.cache_shape = {.latent_layers = std::vector(setup.layers, shape)},
       .output_width = shape.absorbed_width(),
       .length = setup.length,
       .limit = tester.precision.attention_16_bit,
       .make_input = [&](int length) { return SettledInputs(tester.random, tested.host, length).side_by_side(); },
       .run_layer = run_layer,
       .expected = expected,
       .input_widths = {shape.query_width(), shape.absorbed_width(), shape.key_width()},
       .edges = std::vector(shape.indexer.heads > 0 ? 1 : 0, first_sparse_position(shape.indexer)),
       .is_unusual = shape.latent_size != 512});
}

// The end of a context that has KV splits of every length: in a large step, in one that a GPU splits into more partial
// rows than it holds at once, and decoded.
void check_long_context(Tester& tester) {
  constexpr int kStepRows = 2000;
  constexpr int kLength = 34 * kStepRows;
  LatentShape shape = dense_shape(8);
  shape.score_scale = 0.1F;
  const TestLatent layer(tester.backend, tester.random, shape, 0);
  const Table keys = tester.random.normal_table(kLength, shape.key_width());
  // Every step brings the same queries.
  const Table queries = tester.random.normal_table(kStepRows, shape.query_width());
  const Table absorbed = tester.random.normal_table(kStepRows, shape.absorbed_width());
  const std::vector<int> pages = tester.random.permutation(ceil_div(kLength, kPageTokens));
  const auto cache = tester.backend.make_cache({.latent_layers = {shape}}, {.pages = static_cast<int>(pages.size())});
  const auto make_rows = [&](int width) { return tester.backend.make_rows(RowsKind::kActivation, kStepRows, width); };
  const std::array in = {make_rows(queries.width), make_rows(absorbed.width), make_rows(keys.width)};
  const auto out = make_rows(absorbed.width);
  const auto run = [&](int end, int rows) {
    tester.backend.write_rows(rows_before(keys, end, rows).values, *in[2]);
    if (in[0]->count != rows) {
      tester.backend.write_rows(rows_before(queries, kStepRows, rows).values, *in[0]);
      tester.backend.write_rows(rows_before(absorbed, kStepRows, rows).values, *in[1]);
    }
    Step step = plain_step(rows);
    step.sequences[0].position = end - rows;
    step.pages = pages;
    tester.run(step, [&](Operations& ops) { ops.attend_latent(*in[0], *in[1], *in[2], layer.weights, *cache, *out); });
  };
  for (int end = kStepRows; end <= kLength; end += kStepRows) run(end, kStepRows);
  const Table whole = tester.read(*out, kStepRows);
  tester.expect_close("reference", rows_before(whole, kStepRows, 1),
                      oracle::attend_latent(rows_before(queries, kStepRows, 1), rows_before(absorbed, kStepRows, 1),
                                            keys, layer.host, std::array{kLength - 1}),
                      tester.precision.attention_16_bit);
  for (const int rows : {128, 1}) {
    run(kLength, rows);
    tester.expect_same(fmt::format("the last {} rows alone", rows), tester.read(*out, rows),
                       rows_before(whole, kStepRows, rows));
  }
}

Table last_output(Tester& tester, const TestLatent& layer, const SettledInputs& inputs) {
  const int length = inputs.keys.rows();
  Step step = plain_step(length);
  step.pages = tester.random.permutation(ceil_div(length, kPageTokens));
  const auto cache =
      tester.backend.make_cache({.latent_layers = {layer.host.shape}}, {.pages = static_cast<int>(step.pages.size())});
  const auto queries = tester.rows_from(RowsKind::kActivation, inputs.queries);
  const auto absorbed = tester.rows_from(RowsKind::kActivation, inputs.absorbed);
  const auto keys = tester.rows_from(RowsKind::kActivation, inputs.keys);
  const auto out = tester.backend.make_rows(RowsKind::kActivation, length, absorbed->width);
  tester.run(step,
             [&](Operations& ops) { ops.attend_latent(*queries, *absorbed, *keys, layer.weights, *cache, *out); });
  return tester.read(*out, length).gather(std::vector{length - 1});
}

void check_unchosen(Tester& tester) {
  constexpr int kLength = 150;
  LatentShape shape = sparse_shape(2, 4, 8);
  shape.score_scale = 0.05F;
  const TestLatent layer(tester.backend, tester.random, shape, 0);
  SettledInputs inputs(tester.random, layer.host, kLength);
  const oracle::Indexer indexer(inputs.keys, layer.host);
  const std::vector<bool> is_chosen = indexer.choose(
      indexer.score(indexer.match(inputs.queries.row(kLength - 1), kLength - 1), inputs.keys.row(kLength - 1), 0));
  const auto change_pools = [&](bool chosen) {
    for (int token = 0; token < std::ssize(is_chosen) * shape.indexer.pool_tokens; ++token) {
      if (is_chosen[token / shape.indexer.pool_tokens] != chosen) continue;
      for (float& value : inputs.keys.row(token).first(shape.latent_size)) value = -value;
      if (chosen) return;
    }
  };
  const Table before = last_output(tester, layer, inputs);
  change_pools(false);
  tester.expect_same("unchosen tokens changed", last_output(tester, layer, inputs), before);
  change_pools(true);
  if (same_bits(last_output(tester, layer, inputs).values, before.values)) {
    tester.report("can fail", "a chosen token did not move the output");
  }
}

std::string name_of(const LatentCase& setup) {
  const LatentShape& shape = setup.shape;
  const IndexerShape& indexer = shape.indexer;
  return fmt::format("latent {}x{}+{} {} T={}", shape.heads, shape.latent_size, shape.shared_size,
                     indexer.heads > 0 ? fmt::format("index{} top{}", indexer.heads, indexer.chosen) : "dense",
                     setup.length);
}

}  // namespace

void add_mla_cases(Cases& cases, bool is_full) {
  std::vector<LatentCase> setups = {
      {dense_shape(2), is_full ? 1100 : 280, 2, is_full},
      {dense_shape(3), is_full ? 600 : 140, 1, false, 3.5F},
      {sparse_shape(2, 2, 8), is_full ? 600 : 200, 2, true},
      {sparse_shape(5, 9, 3, 64), 140},
      {{.heads = 3, .latent_size = 200, .key_size = 8, .shared_size = 12, .value_size = 8}, 100},
  };
  const size_t quick = setups.size();
  if (is_full) {
    setups.push_back({dense_shape(32, 128), 530});
    setups.push_back({dense_shape(1), 4700});
    setups.push_back({sparse_shape(64, 32, 70), 330});
    setups.push_back({sparse_shape(2, 8, 512), 2200});
    setups.push_back({sparse_shape(70, 3, 8), 100});
  }
  for (size_t i = 0; i < setups.size(); ++i) {
    const LatentCase setup = setups[i];
    cases.push_back(
        {name_of(setup), [=](Tester& tester) { check_latent(tester, setup); }, setup.across_variants, i < quick});
  }
  if (is_full) cases.push_back({"latent 8x512+64 dense, the end of T=68000", check_long_context});
  cases.push_back({"latent reads chosen tokens only", check_unchosen});
}

}  // namespace lockstep::check
