// Gated residual streams, and the n-grams that are added to them.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "check/harness/row_rules.h"
#include "check/harness/sequence_rules.h"

namespace lockstep::check {
namespace {

using enum RowsKind;

// `value(row, column)` gives each.
template <class Value>
Table table_of(int rows, int width, const Value& value) {
  Table table(rows, width);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < width; ++column) table.row(row)[column] = static_cast<float>(value(row, column));
  }
  return table;
}

Table normed_stream(const Table& streams, const NormWeights& norm, int stream) {
  const int width = streams.width / kStreams;
  const auto first = norm.values.begin() + int64_t{stream} * width;
  return NormWeights{{first, first + width}}.apply(streams.columns(stream * width, width));
}

Table normed(const Table& streams, const NormWeights& norm) {
  Table all = normed_stream(streams, norm, 0);
  for (int stream = 1; stream < kStreams; ++stream) all = all.beside(normed_stream(streams, norm, stream));
  return all;
}

void check_start(Tester& tester, int width, bool has_common) {
  RowOperation operation(tester, most_rows(tester, kStreams * width));
  const Table parts = tester.random.with_low_bits(tester.random.uneven_table(kPoolRows, kStreams * width));
  const Table common = has_common ? tester.random.wide_table(kPoolRows, width) : Table(kPoolRows, width);
  const NormWeights norm = tester.make_norm(parts.width);
  const Table sum =
      table_of(kPoolRows, parts.width, [&](int row, int i) { return parts.row(row)[i] + common.row(row)[i % width]; });
  StreamParts rows{};
  for (int s = 0; s < kStreams; ++s) rows[s] = &operation.input(kFloat, parts.columns(s * width, width));
  const Rows* added = has_common ? &operation.input(kFloat, common) : nullptr;
  Rows& streams = operation.expect(operation.rows(kFloat, sum.width), sum, tester.precision.sums, "streams");
  Rows& out = operation.output(kActivation, normed(sum, norm), tester.precision.rounded_sums());
  operation.check([&](Operations& ops) { ops.start_streams(rows, added, streams, norm.norm(), out); });
}

void check_add(Tester& tester, int width, int rank) {
  RowOperation operation(tester, most_rows(tester, kStreams * width));
  const Table old = tester.random.with_low_bits(tester.random.uneven_table(kPoolRows, kStreams * width));
  const Table branch = tester.random.with_low_bits(tester.random.wide_table(kPoolRows, width));
  const Table low = tester.random.normal_table(kPoolRows, rank + kStreams, 6);
  const NormWeights norm = tester.make_norm(old.width);
  const Table sum = table_of(kPoolRows, old.width, [&](int row, int i) {
    return old.row(row)[i] + 2 * oracle::sigmoid(low.row(row)[rank + i / width] / 4.0) * branch.row(row)[i % width];
  });
  const Rows& added = operation.input(kFloat, branch);
  const Rows& logits = operation.input(kActivation, low);
  Rows& streams = operation.expect(operation.input(kFloat, old), sum, tester.precision.sums, "streams");
  Rows& out = operation.output(kActivation, normed(sum, norm), tester.precision.rounded_sums());
  operation.check([&](Operations& ops) { ops.add_to_streams(added, logits, streams, norm.norm(), out); });
}

void check_blend(Tester& tester, int width, int rank) {
  RowOperation operation(tester, most_rows(tester, kStreams * width));
  const GroupShape shape{1, kStreams * width, rank};
  const Table all = tester.random.wide_table(kPoolRows, shape.outputs);
  const Table low = tester.random.normal_table(kPoolRows, rank + kStreams, 6);
  const Table weights = tester.random.normal_table(shape.outputs, rank, 1 / std::sqrt(static_cast<float>(rank)));
  const auto up = tester.backend.make_grouped(shape, weights.values);
  const Table gates = oracle::project_groups(
      table_of(kPoolRows, rank, [&](int row, int i) { return oracle::silu(low.row(row)[i] / 4.0); }), shape,
      weights.values);
  const Table mean = table_of(kPoolRows, width, [&](int row, int column) {
    double sum = 0;
    for (int i = column; i < all.width; i += width) sum += oracle::sigmoid(gates.row(row)[i]) * all.row(row)[i];
    return sum / kStreams;
  });
  const Rows& in = operation.input(kActivation, all);
  const Rows& logits = operation.input(kActivation, low);
  Rows& blended = operation.expect(operation.rows(kFloat, width), mean, tester.precision.rounded_sums(), "blended");
  // Normalised rows can be read only through a GEMM.
  const Weights next(weight_format("bf16"), 64, width, tester.random);
  const MatrixSource source{{next.view}};
  const auto matrix = tester.backend.make_matrix(source);
  Rows& input = operation.rows(kNormalized, width);
  Rows& out = operation.output(kFloat, oracle::project(mean, source), 2 * tester.precision.rounded_sums());
  operation.check([&](Operations& ops) {
    ops.blend_streams(in, logits, *up, &blended, input);
    ops.project(input, *matrix, out);
  });
}

void check_draft_join(Tester& tester, int width) {
  constexpr int kRows = 5;
  const Table embedded = tester.random.uneven_table(kRows, width);
  const Table source = tester.random.uneven_table(2 * kRows, kStreams * width);
  const NormWeights embedding_norm = tester.make_norm(width);
  const NormWeights source_norm = tester.make_norm(source.width);
  const auto embedded_rows = tester.rows_from(kFloat, embedded);
  const auto source_rows = tester.rows_from(kFloat, source);
  const auto both = tester.backend.make_rows(kActivation, kRows, 2 * width);
  const auto left = tester.backend.make_rows(kActivation, kRows, width);
  const auto right = tester.backend.make_rows(kActivation, kRows, width);
  Step step = plain_step(kRows);
  step.source_rows = tester.random.indices(kRows, source.rows());
  for (int stream = 0; stream < kStreams; ++stream) {
    tester.run(step, [&](Operations& ops) {
      ops.join_draft_stream(*embedded_rows, embedding_norm.norm(), *source_rows, source_norm.norm(), stream, *both,
                            *both);
      ops.join_draft_stream(*embedded_rows, embedding_norm.norm(), *source_rows, source_norm.norm(), stream, *left,
                            *right);
    });
    const Table joined = tester.read(*both, kRows);
    tester.expect_close(
        "reference", joined,
        embedding_norm.apply(embedded).beside(normed_stream(source.gather(step.source_rows), source_norm, stream)),
        tester.precision.rounded_sums());
    tester.expect_same("apart", tester.read(*left, kRows).beside(tester.read(*right, kRows)), joined);
  }
}

constexpr int kNgramVocabulary = 6;  // so that the boundary comes often

NgramShape random_hash(Random& random, int width, int order, int heads) {
  NgramShape shape{.width = width, .boundary = 2};
  for (int back = 0; back < order; ++back) shape.multipliers.push_back(random.bits() >> 4 | 1);
  for (int head = 0; head < heads; ++head) {
    shape.first_rows.push_back(shape.table_rows());
    shape.head_rows.push_back(50 + random.below(50));
  }
  return shape;
}

// A negated row stands for another token.
TokenId token_of(std::span<const float> row) {
  return static_cast<TokenId>((std::bit_cast<uint32_t>(std::abs(row[0])) >> 16) + (row[0] < 0 ? 1 : 0)) %
         kNgramVocabulary;
}

void check_lookup(Tester& tester, const char* format, int order, int heads_each, int head_size) {
  constexpr int kShards = 3;
  const NgramShape shape = random_hash(tester.random, 64, order, (order - 1) * heads_each);
  const int shard_rows = static_cast<int>(shape.table_rows()) / kShards + 1;
  std::vector<Weights> shards;
  HostTable table;
  Table values(0, head_size);
  for (int shard = 0; shard < kShards; ++shard) {
    table.shards.push_back(shards.emplace_back(weight_format(format), shard_rows, head_size, tester.random).view);
    values.append(dequantize(table.shards.back()).values);
  }
  const auto expected = [&](const Table& in, std::span<const int> positions) {
    Table out(0, shape.heads() * head_size);
    for (const int position : positions) {
      int start = position;  // of the text since the last boundary
      while (start > 0 && token_of(in.row(start - 1)) != shape.boundary) --start;
      for (int head = 0; head < shape.heads(); ++head) {
        uint64_t hash = 0;
        for (int back = 0; back < 2 + head / heads_each; ++back) {
          hash ^=
              (position - back >= start ? token_of(in.row(position - back)) : shape.boundary) * shape.multipliers[back];
        }
        out.append(values.row(shape.first_rows[head] + hash % shape.head_rows[head]));
      }
    }
    return out;
  };
  const auto run_layer = [&](Operations& ops, size_t layer, const SequenceInputs& /*in*/, Cache& cache, Rows& out) {
    ops.look_up_ngrams({.layer = static_cast<int>(layer), .table = &table}, cache, out);
  };
  check_sequence_rules(tester, {.cache_shape = {.ngram_layers = {shape, shape}},
                                .output_width = shape.heads() * head_size,
                                .length = 300,
                                .limit = tester.precision.rounded_sums(),
                                .make_input = [&](int length) { return tester.random.normal_table(length, 1); },
                                .run_layer = run_layer,
                                .expected = expected,
                                .token_of = token_of});
}

Table gated_values(const Table& projected, const Table& queries, const NormWeights& key_norm) {
  const int width = queries.width / kStreams;
  const Table keys = normed(projected.columns(0, queries.width), key_norm);
  const Table gates = table_of(keys.rows(), kStreams, [&](int row, int stream) {
    const auto of = [&](std::span<const float> all) {
      return oracle::widen(all.subspan(size_t{1} * stream * width, width));
    };
    const double score = oracle::dot(of(keys.row(row)), of(queries.row(0))) / std::sqrt(width);
    return oracle::sigmoid(std::copysign(std::sqrt(std::abs(score)), score));
  });
  return table_of(keys.rows(), keys.width, [&](int row, int i) {
    return gates.row(row)[i / width] * projected.row(row)[keys.width + i % width];
  });
}

// Every token's streams start as one embedding.
void check_ngram_values(Tester& tester, int width, int order, int length) {
  const NgramShape shape = random_hash(tester.random, width, order, order - 1);
  const Weights embedding(weight_format("bf16"), 16, width, tester.random);
  const auto table = tester.backend.make_matrix({{embedding.view}});
  const Table first = dequantize(embedding.view).gather(std::array{0});
  const Table start = first.beside(first).beside(first).beside(first);
  const std::array norms = {tester.make_norm(start.width), tester.make_norm(start.width), tester.make_norm(start.width),
                            tester.make_norm(start.width)};
  const NormWeights& query_norm = norms[0];
  const NormWeights& next_norm = norms[3];
  const Table taps = tester.random.normal_table(start.width, kConvTaps, 0.5F);
  const auto conv = tester.backend.make_vector(taps.values);
  const int capacity = std::min(2048, length + 400);
  const auto embedded = tester.backend.make_rows(kFloat, capacity, width);
  const auto streams = tester.backend.make_rows(kFloat, capacity, start.width);
  const auto run_layer = [&](Operations& ops, size_t layer, const SequenceInputs& in, Cache& cache, Rows& out) {
    const Rows* part = embedded.get();
    ops.embed(*table, *embedded);
    ops.start_streams({part, part, part, part}, nullptr, *streams, query_norm.norm(), out);
    ops.add_ngrams(*in[0], {static_cast<int>(layer), nullptr, norms[1].norm(), norms[2].norm(), conv.get()}, cache,
                   *streams, next_norm.norm(), out);
  };
  const auto expected = [&](const Table& in, std::span<const int> positions) {
    const Table gated = gated_values(in, normed(start, query_norm), norms[1]);
    const Table inputs = normed(gated, norms[2]);
    const auto value = [&](int index, int channel) {
      double sum = 0;
      for (int tap = kConvTaps - 1, row = positions[index]; tap >= 0 && row >= 0; --tap, row -= order) {
        sum += double{taps.row(channel)[tap]} * inputs.row(row)[channel];
      }
      return start.row(0)[channel] + gated.row(positions[index])[channel] + oracle::silu(sum);
    };
    return normed(table_of(static_cast<int>(positions.size()), start.width, value), next_norm);
  };
  check_sequence_rules(
      tester, {.cache_shape = {.ngram_layers = {shape, shape}},
               .output_width = start.width,
               .length = length,
               // The root in the gate is steep near zero.
               .limit = 3 * tester.precision.rounded_sums(),
               .make_input = [&](int rows) { return tester.random.normal_table(rows, shape.projected_width()); },
               .run_layer = run_layer,
               .expected = expected,
               .reach = order});
}

}  // namespace

void add_stream_cases(Cases& cases, bool is_full) {
  const auto add = [&](std::string name, std::function<void(Tester&)> body, bool across_variants = false) {
    cases.push_back({std::move(name), std::move(body), across_variants});
  };
  std::vector<std::pair<int, int>> sizes = {{192, 64}};  // a stream's width and the gates' rank
  if (is_full) sizes.insert(sizes.end(), {{2560, 320}, {4160, 512}});
  for (const auto& size : sizes) {
    const int width = size.first;
    const int rank = size.second;
    add(fmt::format("gated streams start {}", width), [=](Tester& tester) {
      for (const bool has_common : {false, true}) check_start(tester, width, has_common);
    });
    add(fmt::format("gated streams add {}", width), [=](Tester& tester) { check_add(tester, width, rank); });
    add(
        fmt::format("gated streams blend {} rank {}", width, rank),
        [=](Tester& tester) { check_blend(tester, width, rank); }, width < 1000);
    add(fmt::format("gated streams draft join {}", width), [=](Tester& tester) { check_draft_join(tester, width); });
  }
  add("n-grams lookup bf16 order 3", [](Tester& tester) { check_lookup(tester, "bf16", 3, 2, 16); });
  add("n-grams lookup q4_0 order 4", [](Tester& tester) { check_lookup(tester, "q4_0", 4, 2, 160); });
  add(
      "n-grams values 192 order 3", [](Tester& tester) { check_ngram_values(tester, 192, 3, 130); }, true);
  if (is_full) add("n-grams values 2560 order 2", [](Tester& tester) { check_ngram_values(tester, 2560, 2, 300); });
}

}  // namespace lockstep::check
