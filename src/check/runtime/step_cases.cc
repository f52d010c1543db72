// The operations that read or write the rows that a step names.

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>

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
  const auto residual = tester.rows_from(RowsKind::kFloat, input);
  const auto normalized = backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto selected = backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto out = backend.make_rows(RowsKind::kFloat, kSourceRows, head.view.rows);

  tester.run(plain_step(kSourceRows), [&](Operations& ops) {
    ops.normalize(*residual, norm.norm(), *normalized);
    ops.project(*normalized, *matrix, *out);
  });
  const Table all = tester.read(*out, kSourceRows);
  tester.expect_close("reference", all, oracle::project(norm.apply(input), {{head.view}}),
                      tester.precision.rounded_sums());

  for (const auto& range : {std::pair{0, 1}, {0, 5}, {3, 1}, {7, 17}, {64, 70}}) {
    const int first = range.first;
    const int count = range.second;
    const std::vector<int> rows = tester.random.indices(first + count + 2, kSourceRows);
    Step step = plain_step(kSourceRows);
    for (const int row : rows) step.outputs.push_back({.row = row});
    const StepProgram outputs = [&](Operations& ops) {
      ops.select_outputs(*normalized, nullptr, first, count, *selected);
      ops.project(*selected, *matrix, *out);
    };
    const Table expected = all.gather(std::span(rows).subspan(first, count));
    tester.poison(*out, count);
    tester.run(step, [&](Operations& ops) {
      ops.normalize(*residual, norm.norm(), *normalized);
      outputs(ops);
    });
    tester.expect_same(fmt::format("row identity, outputs {}-{}", first, first + count - 1), tester.read(*out, count),
                       expected);
    tester.poison(*selected, count);
    tester.run({.outputs = step.outputs}, outputs);
    tester.expect_same(fmt::format("a step of outputs alone, m={}", count), tester.read(*out, count), expected);
  }
}

// Each round holds some rows of its own, and draws on those and on the ones held earlier, after their source is gone.
void check_hold_rows(Tester& tester, int width) {
  constexpr int kPlaces = 12;
  Backend& backend = tester.backend;
  const Weights head(weight_format("BF16"), 100, width, tester.random);
  const Weights mixer(weight_format("BF16"), width, 64, tester.random);
  const auto matrix = backend.make_matrix({{head.view}});
  const auto mixer_out = backend.make_matrix({{mixer.view}});
  const NormWeights norm = tester.make_norm(width);
  const auto normalized = backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto held = backend.make_rows(RowsKind::kNormalized, kPlaces, width);
  const auto selected = backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto out = backend.make_rows(RowsKind::kFloat, kSourceRows, head.view.rows);

  std::map<int, std::vector<float>> logits_by_place;
  for (const int rows : {1, kSourceRows, 4, 40, 2}) {
    const auto residual = tester.rows_from(RowsKind::kFloat, tester.random.uneven_table(rows, width));
    const auto mixed = tester.random_rows(RowsKind::kActivation, rows, 64);
    Step layers = plain_step(rows);
    for (int row = 0; row < rows; ++row) layers.outputs.push_back({.row = row});
    tester.run(layers, [&](Operations& ops) {
      ops.project_add_normalize(*mixed, *mixer_out, *residual, norm.norm(), *normalized);
      ops.select_outputs(*normalized, nullptr, 0, rows, *selected);
      ops.project(*selected, *matrix, *out);
    });
    const Table all = tester.read(*out, rows);

    Step step{.outputs = {{.row = rows - 1}}};
    Table expected = all.gather(std::vector{rows - 1});
    const std::vector<int> places = tester.random.permutation(kPlaces);
    for (const int place : std::span(places).first(3)) {
      step.holds.push_back({tester.random.below(rows), place});
      const std::span logits = all.row(step.holds.back().row);
      logits_by_place[place].assign(logits.begin(), logits.end());
    }
    for (const auto& [place, logits] : logits_by_place) {
      step.outputs.push_back({.row = held_row(place)});
      expected.append(logits);
    }
    tester.poison(*out, expected.rows());
    tester.run(step, [&](Operations& ops) {
      ops.hold_rows(*normalized, *held);
      ops.select_outputs(*normalized, held.get(), 0, expected.rows(), *selected);
      ops.project(*selected, *matrix, *out);
    });
    tester.expect_same(fmt::format("held rows, m={}", rows), tester.read(*out, expected.rows()), expected);
  }
}

// As a model has it: after embed and scale, which must not reach the placed rows. With none placed, the tokens' stay.
void check_place_embeddings(Tester& tester, int width) {
  const Weights weights(weight_format("BF16"), 100, width, tester.random);
  const auto table = tester.backend.make_matrix({{weights.view}});
  const auto residual = tester.backend.make_rows(RowsKind::kFloat, kSourceRows, width);
  for (const auto& [count, placed] : {std::pair{1, 1}, {5, 2}, {5, 0}, {kSourceRows, 67}, {kSourceRows, kSourceRows}}) {
    Step step = plain_step(count);
    step.tokens = tester.random.indices(count, weights.view.rows);
    step.embedded_rows = tester.random.permutation(count);
    step.embedded_rows.resize(placed);
    std::ranges::sort(step.embedded_rows);
    const Table embeddings = tester.random.with_low_bits(tester.random.uneven_table(placed, width));
    step.embeddings = embeddings.values;
    Table expected = dequantize(weights.view).gather(step.tokens);
    for (float& value : expected.values) value *= 4;
    for (int i = 0; i < placed; ++i) std::ranges::copy(embeddings.row(i), expected.row(step.embedded_rows[i]).begin());
    tester.run(step, [&](Operations& ops) {
      ops.embed(*table, *residual);
      ops.scale(*residual, 4);
      ops.place_embeddings(*residual);
    });
    tester.expect_same(fmt::format("reference, {} of {} rows", placed, count), tester.read(*residual, count), expected);
  }
}

// As a model has it: after a GEMM that adds to the residual, which a back end may put off.
void check_keep_hidden(Tester& tester, int width) {
  const Weights weights(weight_format("BF16"), width, 64, tester.random);
  const auto matrix = tester.backend.make_matrix({{weights.view}});
  const NormWeights norm = tester.make_norm(width);
  const Table inputs = tester.random.wide_table(kSourceRows, weights.view.cols);
  const Table before = tester.random.with_low_bits(tester.random.uneven_table(kSourceRows, width));
  const auto in = tester.rows_from(RowsKind::kActivation, inputs);
  const auto residual = tester.rows_from(RowsKind::kFloat, before);
  const auto normalized = tester.backend.make_rows(RowsKind::kNormalized, kSourceRows, width);
  const auto hidden_of = [&](const std::vector<int>& picks, const std::vector<int>& wanted) {
    Step step = plain_step(static_cast<int>(picks.size()));
    step.hidden_rows = wanted;
    tester.backend.write_rows(inputs.gather(picks).values, *in);
    tester.backend.write_rows(before.gather(picks).values, *residual);
    const StepResult result = tester.run(step, [&](Operations& ops) {
      ops.project_add_normalize(*in, *matrix, *residual, norm.norm(), *normalized);
      ops.keep_hidden(*residual, norm.norm());
    });
    Table hidden(result.hidden, width);
    if (hidden.values.size() != wanted.size() * width) fail("{} hidden rows came for {}", hidden.rows(), wanted.size());
    return hidden;
  };
  std::vector<int> everything(kSourceRows);
  std::iota(everything.begin(), everything.end(), 0);
  const Table all = hidden_of(everything, everything);
  // Rounding to BF16 on the way would be a thousand times this limit.
  tester.expect_close("reference", all, norm.apply(tester.read(*residual, kSourceRows)), 3e-6);
  for (const auto& [count, wanted] : {std::pair{1, 1}, {4, 7}, {4, 0}, {40, 3}}) {
    const std::vector<int> picks = tester.random.indices(count, kSourceRows);
    const std::vector<int> rows = tester.random.indices(wanted, count);
    tester.expect_same(fmt::format("row identity, {} of {} rows", wanted, count), hidden_of(picks, rows),
                       all.gather(picks).gather(rows));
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

  const Table expected =
      embedding_norm.apply(embeddings).beside(hidden_norm.apply(source_norm.apply(sources)).gather(source_of));
  std::vector<int> everything(kSourceRows);
  std::iota(everything.begin(), everything.end(), 0);
  const Table all = join(everything);
  tester.expect_close("reference", all, expected, tester.precision.rounded_sums());
  for (const int count : {1, 3, 8, 17, 129}) {
    const std::vector<int> picks = tester.random.indices(count, kSourceRows);
    tester.expect_same(fmt::format("row identity, m={}", count), join(picks), all.gather(picks));
  }
}

}  // namespace

void add_step_cases(Cases& cases) {
  const auto add = [&](const char* name, void (*check)(Tester&, int)) {
    for (const int width : {64, 576, 4096}) {
      cases.push_back(
          {fmt::format("{} {}", name, width), [=](Tester& tester) { check(tester, width); }, false, width == 576});
    }
  };
  add("place_embeddings", check_place_embeddings);
  add("join_draft_input", check_join_draft_input);
  add("keep_hidden", check_keep_hidden);
  add("hold_rows", check_hold_rows);
  add("select_outputs", check_select_outputs);
}

}  // namespace lockstep::check
