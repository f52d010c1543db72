#include <fmt/core.h>

#include <cmath>

#include "check/harness/layers.h"
#include "check/harness/tester.h"

namespace lockstep::check {
namespace {

constexpr int kRows = 4;

std::unique_ptr<Rows> random_rows(Tester& tester, RowsKind kind, int rows, int width) {
  return tester.rows_from(kind, tester.random.normal_table(rows, width));
}

void expect_refusal(Tester& tester, const std::string& what, const Rows& out, const StepProgram& operation) {
  const Table before = tester.read(out, out.count);
  bool was_refused = false;
  tester.run(plain_step(kRows), [&](Operations& ops) {
    try {
      operation(ops);
    } catch (const Error&) {
      was_refused = true;
    }
  });
  if (!was_refused) return tester.report("refuses", what + " was accepted");
  tester.expect_same("refuses " + what + ", output untouched", tester.read(out, before.rows()), before);
}

void check_product_refusals(Tester& tester) {
  Backend& backend = tester.backend;
  const Weights weights(weight_format("Q8_0"), 128, 128, tester.random);
  const auto matrix = backend.make_matrix({{weights.view}});
  const auto gated = backend.make_matrix({{weights.view, weights.view}, {}, true});
  const NormWeights norm = tester.make_norm(128);
  const auto in = random_rows(tester, RowsKind::kActivation, kRows, 128);
  const auto out = random_rows(tester, RowsKind::kActivation, kRows, 128);
  const auto wide = random_rows(tester, RowsKind::kActivation, kRows, 192);
  const auto short_out = random_rows(tester, RowsKind::kActivation, kRows - 1, 128);
  const auto normalized = random_rows(tester, RowsKind::kNormalized, kRows, 128);
  const auto wide_stream = random_rows(tester, RowsKind::kFloat, kRows, 192);
  expect_refusal(tester, "an input of the wrong width", *out,
                 [&](Operations& ops) { ops.project(*wide, *matrix, *out); });
  expect_refusal(tester, "an output of the wrong width", *wide,
                 [&](Operations& ops) { ops.project(*in, *matrix, *wide); });
  expect_refusal(tester, "an output with too few rows", *short_out,
                 [&](Operations& ops) { ops.project(*in, *matrix, *short_out); });
  expect_refusal(tester, "a gated output of the wrong width", *wide,
                 [&](Operations& ops) { ops.project_gated(*in, *gated, *wide); });
  expect_refusal(tester, "a stream of the wrong width", *wide_stream, [&](Operations& ops) {
    ops.project_add_normalize(*in, *matrix, *wide_stream, norm.norm(), *normalized);
  });
  expect_refusal(tester, "embedding into the wrong width", *wide_stream,
                 [&](Operations& ops) { ops.embed(*matrix, *wide_stream); });
}

void check_mixer_refusals(Tester& tester) {
  Backend& backend = tester.backend;
  const TestAttention attention(backend, tester.random, {1, 1, 128, 128}, false, 0);
  const TestDelta delta(backend, tester.random, {1, 1, 128}, 0.1F, 0);
  const auto cache = backend.make_cache({{attention.host.shape}, {delta.host.shape}}, {.pages = 1, .slots = 1});
  const auto in = random_rows(tester, RowsKind::kActivation, kRows, 1024);
  const auto out = random_rows(tester, RowsKind::kActivation, kRows, 128);
  expect_refusal(tester, "attention over the wrong width", *out,
                 [&](Operations& ops) { ops.attend(*in, attention.weights, *cache, *out); });
  expect_refusal(tester, "the delta rule over the wrong width", *out,
                 [&](Operations& ops) { ops.delta_rule(*in, delta.weights, *cache, *out); });
}

void check_row_product_refusals(Tester& tester) {
  Backend& backend = tester.backend;
  const Table weights = tester.random.normal_table(128, 64);
  const auto floats = backend.make_vector(weights.values);
  const auto groups = backend.make_grouped({2, 64, 64, 64, 64}, weights.values);
  const auto stream = random_rows(tester, RowsKind::kFloat, kRows, 128);
  const auto logits = random_rows(tester, RowsKind::kFloat, kRows, 24);
  const auto short_logits = random_rows(tester, RowsKind::kFloat, kRows - 1, 64);
  const auto narrow = random_rows(tester, RowsKind::kActivation, kRows, 128);
  const auto wide = random_rows(tester, RowsKind::kActivation, kRows, 192);
  const auto out = random_rows(tester, RowsKind::kActivation, kRows, 128);
  const auto narrow_out = random_rows(tester, RowsKind::kActivation, kRows, 64);
  expect_refusal(tester, "FP32 weights of the wrong size", *logits,
                 [&](Operations& ops) { ops.project_floats(*stream, *floats, *logits); });
  expect_refusal(tester, "an FP32 output with too few rows", *short_logits,
                 [&](Operations& ops) { ops.project_floats(*stream, *floats, *short_logits); });
  expect_refusal(tester, "groups that read past the row", *out,
                 [&](Operations& ops) { ops.project_groups(*narrow, *groups, *out); });
  expect_refusal(tester, "a grouped output of the wrong width", *narrow_out,
                 [&](Operations& ops) { ops.project_groups(*wide, *groups, *narrow_out); });
}

void check_stream_refusals(Tester& tester) {
  const NormWeights norm = tester.make_norm(64);
  const NormWeights wide_norm = tester.make_norm(128);
  const NormWeights base = tester.make_norm(kMixingWidth);
  const MixingWeights weights{base.vector.get(), {1, 1, 1}, 1e-5F, 1e-6F, 20};
  const auto branch = random_rows(tester, RowsKind::kFloat, kRows, 64);
  const auto short_branch = random_rows(tester, RowsKind::kFloat, kRows - 1, 64);
  const auto wide = random_rows(tester, RowsKind::kFloat, kRows, 128);
  const auto stream = random_rows(tester, RowsKind::kFloat, kRows, 64);
  const auto streams = random_rows(tester, RowsKind::kFloat, kRows, kStreams * 64);
  const auto short_mixing = random_rows(tester, RowsKind::kFloat, kRows - 1, kMixingWidth);
  const auto normalized = random_rows(tester, RowsKind::kNormalized, kRows, 64);
  expect_refusal(tester, "branches of two widths", *branch,
                 [&](Operations& ops) { ops.merge_branches(*branch, norm.norm(), *wide, wide_norm.norm()); });
  expect_refusal(tester, "a branch with too few rows", *stream, [&](Operations& ops) {
    ops.add_branch(*short_branch, norm.norm(), *stream, 2, norm.norm(), *normalized);
  });
  expect_refusal(tester, "a branch's norm of the wrong width", *stream, [&](Operations& ops) {
    ops.add_branch(*branch, wide_norm.norm(), *stream, 2, norm.norm(), *normalized);
  });
  expect_refusal(tester, "scattering the wrong width", *streams,
                 [&](Operations& ops) { ops.scatter_streams(*wide, nullptr, *streams); });
  expect_refusal(tester, "scattering by too few mixings", *streams,
                 [&](Operations& ops) { ops.scatter_streams(*branch, short_mixing.get(), *streams); });
  expect_refusal(tester, "gathering by too few mixings", *stream, [&](Operations& ops) {
    ops.gather_streams(*streams, &weights, *short_mixing, *stream, norm.norm(), *normalized);
  });
  expect_refusal(tester, "gathering into the wrong width", *wide, [&](Operations& ops) {
    ops.gather_streams(*streams, nullptr, *short_mixing, *wide, norm.norm(), *normalized);
  });
}

// A back end need not take every width, but must not get one wrong.
void check_odd_width(Tester& tester) {
  const Weights weights(weight_format("BF16"), 24, 40, tester.random);
  const Table input = tester.random.wide_table(kRows, weights.view.cols);
  std::unique_ptr<Matrix> matrix;
  try {
    matrix = tester.backend.make_matrix({{weights.view}});
  } catch (const Error&) {
    return;
  }
  const auto in = tester.rows_from(RowsKind::kActivation, input);
  const auto out = tester.backend.make_rows(RowsKind::kFloat, kRows, weights.view.rows);
  tester.run(plain_step(kRows), [&](Operations& ops) { ops.project(*in, *matrix, *out); });
  tester.expect_close("reference", tester.read(*out, kRows), oracle::project(input, {{weights.view}}),
                      tester.precision.sums);
}

}  // namespace

void add_refusal_cases(Cases& cases) {
  cases.push_back({"refuses or computes a width of 40", check_odd_width});
  cases.push_back({"refuses mismatched products", check_product_refusals});
  cases.push_back({"refuses mismatched mixers", check_mixer_refusals});
  cases.push_back({"refuses mismatched FP32 and grouped products", check_row_product_refusals});
  cases.push_back({"refuses mismatched branches and streams", check_stream_refusals});
}

}  // namespace lockstep::check
