#include <fmt/core.h>

#include <cmath>

#include "check/harness/layers.h"
#include "check/harness/tester.h"

namespace lockstep::check {
namespace {

constexpr int kRows = 4;

std::unique_ptr<Rows> random_rows(Gate& gate, RowsKind kind, int rows, int width) {
  return gate.rows_from(kind, gate.random.normal_table(rows, width));
}

void expect_refusal(Gate& gate, const std::string& what, const Rows& out, const std::function<void()>& operation) {
  const Table before = gate.read(out, out.count);
  bool was_refused = false;
  gate.run(plain_step(kRows), [&] {
    try {
      operation();
    } catch (const Error&) {
      was_refused = true;
    }
  });
  if (!was_refused) return gate.report("refuses", what + " was accepted");
  gate.expect_same("refuses " + what + ", output untouched", gate.read(out, before.rows()), before);
}

void check_product_refusals(Gate& gate) {
  Backend& backend = gate.backend;
  const Weights weights(weight_format("Q8_0"), 128, 128, gate.random);
  const auto matrix = backend.make_matrix({{weights.view}});
  const auto gated = backend.make_matrix({{weights.view, weights.view}, {}, true});
  const NormWeights norm = gate.make_norm(128);
  const auto in = random_rows(gate, RowsKind::kActivation, kRows, 128);
  const auto out = random_rows(gate, RowsKind::kActivation, kRows, 128);
  const auto wide = random_rows(gate, RowsKind::kActivation, kRows, 192);
  const auto short_out = random_rows(gate, RowsKind::kActivation, kRows - 1, 128);
  const auto wide_stream = random_rows(gate, RowsKind::kFloat, kRows, 192);
  expect_refusal(gate, "an input of the wrong width", *out, [&] { backend.project(*wide, *matrix, *out); });
  expect_refusal(gate, "an output of the wrong width", *wide, [&] { backend.project(*in, *matrix, *wide); });
  expect_refusal(gate, "an output with too few rows", *short_out, [&] { backend.project(*in, *matrix, *short_out); });
  expect_refusal(gate, "a gated output of the wrong width", *wide, [&] { backend.project_gated(*in, *gated, *wide); });
  expect_refusal(gate, "a stream of the wrong width", *wide_stream,
                 [&] { backend.project_add_normalize(*in, *matrix, *wide_stream, norm.norm(), *out); });
  expect_refusal(gate, "embedding into the wrong width", *wide_stream, [&] { backend.embed(*matrix, *wide_stream); });
}

void check_mixer_refusals(Gate& gate) {
  Backend& backend = gate.backend;
  const TestAttention attention(backend, gate.random, {1, 1, 128, 128}, false, 0);
  const TestDelta delta(backend, gate.random, {1, 1, 128}, 0.1F, 0);
  const auto cache = backend.make_cache({{attention.host.shape}, {delta.host.shape}}, {.pages = 1, .slots = 1});
  const auto in = random_rows(gate, RowsKind::kActivation, kRows, 1024);
  const auto out = random_rows(gate, RowsKind::kActivation, kRows, 128);
  expect_refusal(gate, "attention over the wrong width", *out,
                 [&] { backend.attend(*in, attention.weights, *cache, *out); });
  expect_refusal(gate, "the delta rule over the wrong width", *out,
                 [&] { backend.delta_rule(*in, delta.weights, *cache, *out); });
}

void check_row_product_refusals(Gate& gate) {
  Backend& backend = gate.backend;
  const Table weights = gate.random.normal_table(128, 64);
  const auto floats = backend.make_vector(weights.values);
  const auto groups = backend.make_grouped({2, 64, 64, 64, 64}, weights.values);
  const auto stream = random_rows(gate, RowsKind::kFloat, kRows, 128);
  const auto logits = random_rows(gate, RowsKind::kFloat, kRows, 24);
  const auto short_logits = random_rows(gate, RowsKind::kFloat, kRows - 1, 64);
  const auto narrow = random_rows(gate, RowsKind::kActivation, kRows, 128);
  const auto wide = random_rows(gate, RowsKind::kActivation, kRows, 192);
  const auto out = random_rows(gate, RowsKind::kActivation, kRows, 128);
  const auto narrow_out = random_rows(gate, RowsKind::kActivation, kRows, 64);
  expect_refusal(gate, "FP32 weights of the wrong size", *logits,
                 [&] { backend.project_floats(*stream, *floats, *logits); });
  expect_refusal(gate, "an FP32 output with too few rows", *short_logits,
                 [&] { backend.project_floats(*stream, *floats, *short_logits); });
  expect_refusal(gate, "groups that read past the row", *out, [&] { backend.project_groups(*narrow, *groups, *out); });
  expect_refusal(gate, "a grouped output of the wrong width", *narrow_out,
                 [&] { backend.project_groups(*wide, *groups, *narrow_out); });
}

void check_stream_refusals(Gate& gate) {
  Backend& backend = gate.backend;
  const NormWeights norm = gate.make_norm(64);
  const NormWeights wide_norm = gate.make_norm(128);
  const NormWeights base = gate.make_norm(kMixingWidth);
  const MixingWeights weights{base.vector.get(), {1, 1, 1}, 1e-5F, 1e-6F, 20};
  const auto branch = random_rows(gate, RowsKind::kFloat, kRows, 64);
  const auto short_branch = random_rows(gate, RowsKind::kFloat, kRows - 1, 64);
  const auto wide = random_rows(gate, RowsKind::kFloat, kRows, 128);
  const auto stream = random_rows(gate, RowsKind::kFloat, kRows, 64);
  const auto streams = random_rows(gate, RowsKind::kFloat, kRows, kStreams * 64);
  const auto short_mixing = random_rows(gate, RowsKind::kFloat, kRows - 1, kMixingWidth);
  const auto normalized = random_rows(gate, RowsKind::kActivation, kRows, 64);
  expect_refusal(gate, "branches of two widths", *branch,
                 [&] { backend.merge_branches(*branch, norm.norm(), *wide, wide_norm.norm()); });
  expect_refusal(gate, "a branch with too few rows", *stream,
                 [&] { backend.add_branch(*short_branch, norm.norm(), *stream, 2, norm.norm(), *normalized); });
  expect_refusal(gate, "a branch's norm of the wrong width", *stream,
                 [&] { backend.add_branch(*branch, wide_norm.norm(), *stream, 2, norm.norm(), *normalized); });
  expect_refusal(gate, "scattering the wrong width", *streams,
                 [&] { backend.scatter_streams(*wide, nullptr, *streams); });
  expect_refusal(gate, "scattering by too few mixings", *streams,
                 [&] { backend.scatter_streams(*branch, short_mixing.get(), *streams); });
  expect_refusal(gate, "gathering by too few mixings", *stream,
                 [&] { backend.gather_streams(*streams, &weights, *short_mixing, *stream, norm.norm(), *normalized); });
  expect_refusal(gate, "gathering into the wrong width", *wide,
                 [&] { backend.gather_streams(*streams, nullptr, *short_mixing, *wide, norm.norm(), *normalized); });
}

// A back end need not take every width, but must not get one wrong.
void check_odd_width(Gate& gate) {
  const Weights weights(weight_format("BF16"), 24, 40, gate.random);
  const Table input = gate.random.wide_table(kRows, weights.view.cols);
  std::unique_ptr<Matrix> matrix;
  try {
    matrix = gate.backend.make_matrix({{weights.view}});
  } catch (const Error&) {
    return;
  }
  const auto in = gate.rows_from(RowsKind::kActivation, input);
  const auto out = gate.backend.make_rows(RowsKind::kFloat, kRows, weights.view.rows);
  gate.run(plain_step(kRows), [&] { gate.backend.project(*in, *matrix, *out); });
  gate.expect_close("reference", gate.read(*out, kRows), oracle::project(input, {{weights.view}}), gate.precision.sums);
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
