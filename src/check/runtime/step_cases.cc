// The operations that pick rows by the step: select_outputs and join_draft_input.

#include <fmt/core.h>

#include <cmath>

#include "check/harness/oracle.h"
#include "check/harness/tester.h"

namespace lockstep::check {
namespace {

constexpr int kSourceRows = 150;

void check_select_outputs(Tester& tester, int width) {
  Backend& backend = tester.backend;
  const Weights head(weight_format("BF16"), 100, width, tester.random);
  const auto matrix = backend.make_matrix({{head.view}});
  const NormWeights norm = tester.make_norm(width);
  const Table input = tester.random.uneven_table(kSourceRows, width);
  const auto stream = tester.rows_from(RowsKind::kFloat, input);
  const auto normalized = backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto selected = backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto out = backend.make_rows(RowsKind::kFloat, kSourceRows, head.view.rows);

  tester.run(plain_step(kSourceRows), [&](Operations& ops) {
    ops.normalize(*stream, norm.norm(), *normalized);
    ops.project(*normalized, *matrix, *out);
  });
  const Table all = tester.read(*out, kSourceRows);
  tester.expect_close("reference", all,
                      oracle::project(oracle::normalize(input, norm.values, NormWeights::kEpsilon), {{head.view}}),
                      std::hypot(tester.precision.sums, tester.precision.activation));

  for (const auto& range : {std::pair{0, 1}, {0, 5}, {3, 1}, {7, 17}, {64, 70}}) {
    const int first = range.first;
    const int count = range.second;
    const std::vector<int> rows = tester.random.indices(first + count + 2, kSourceRows);
    Step step = plain_step(kSourceRows);
    for (const int row : rows) step.outputs.push_back({.row = row});
    tester.poison(*out, count);
    tester.run(step, [&](Operations& ops) {
      ops.normalize(*stream, norm.norm(), *normalized);
      ops.select_outputs(*normalized, first, count, *selected);
      ops.project(*selected, *matrix, *out);
    });
    tester.expect_same(fmt::format("row identity, outputs {}-{}", first, first + count - 1), tester.read(*out, count),
                       all.gather(std::span(rows).subspan(first, count)));
  }
}

void check_join_draft_input(Tester& tester, int width) {
  Backend& backend = tester.backend;
  const NormWeights embedding_norm = tester.make_norm(width);
  const NormWeights source_norm = tester.make_norm(width);
  const NormWeights hidden_norm = tester.make_norm(width);
  const Table embeddings = tester.random.uneven_table(kSourceRows, width);
  const Table sources = tester.random.uneven_table(kSourceRows, width);
  const std::vector<int> source_of = tester.random.permutation(kSourceRows);
  const auto source = tester.rows_from(RowsKind::kFloat, sources);
  const auto embedded = backend.make_rows(RowsKind::kFloat, kSourceRows, width);
  const auto out = backend.make_rows(RowsKind::kActivation, kSourceRows, 2 * width);
  const auto join = [&](const std::vector<int>& picks) {
    const int count = static_cast<int>(picks.size());
    Step step = plain_step(count);
    for (const int pick : picks) step.source_rows.push_back(source_of[pick]);
    backend.write_rows(embeddings.gather(picks).values, *embedded);
    tester.poison(*out, count);
    tester.run(step, [&](Operations& ops) {
      ops.join_draft_input(*embedded, embedding_norm.norm(), *source, source_norm.norm(), hidden_norm.norm(), *out);
    });
    return tester.read(*out, count);
  };

  constexpr float kEpsilon = NormWeights::kEpsilon;
  const Table left = oracle::normalize(embeddings, embedding_norm.values, kEpsilon);
  const Table right =
      oracle::normalize(oracle::normalize(sources, source_norm.values, kEpsilon), hidden_norm.values, kEpsilon);
  Table expected(0, 2 * width);
  std::vector<int> everything;
  for (int row = 0; row < kSourceRows; ++row) {
    expected.append(left.row(row));
    expected.append(right.row(source_of[row]));
    everything.push_back(row);
  }
  const Table all = join(everything);
  tester.expect_close("reference", all, expected, std::hypot(tester.precision.sums, tester.precision.activation));
  for (const int count : {1, 3, 8, 17, 129}) {
    const std::vector<int> picks = tester.random.indices(count, kSourceRows);
    tester.expect_same(fmt::format("row identity, m={}", count), join(picks), all.gather(picks));
  }
}

}  // namespace

void add_gather_cases(Cases& cases) {
  for (const int width : {64, 576, 4096}) {
    cases.push_back({fmt::format("select_outputs {}", width),
                     [=](Tester& tester) { check_select_outputs(tester, width); }, false, width == 576});
    cases.push_back({fmt::format("join_draft_input {}", width),
                     [=](Tester& tester) { check_join_draft_input(tester, width); }, false, width == 576});
  }
}

}  // namespace lockstep::check
