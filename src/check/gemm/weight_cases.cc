// Reads every stored weight back, through embed and through GEMMs with one-hot rows. A misplaced or misread weight
// is then reported by its own row and column.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "check/harness/tester.h"
#include "formats/traits.h"

namespace lockstep::check {
namespace {

constexpr int kRows = 150;
constexpr int kCols = 512;

Table weights_by_gemm(Tester& tester, const MatrixView& view, int launch_rows) {
  const auto matrix = tester.backend.make_matrix({{view}});
  const auto in = tester.backend.make_rows(RowsKind::kActivation, launch_rows, view.cols);
  const auto out = tester.backend.make_rows(RowsKind::kFloat, launch_rows, view.rows);
  Table weights(view.rows, view.cols);
  for (int first = 0; first < view.cols; first += launch_rows) {
    Table one_hot(launch_rows, view.cols);
    for (int i = 0; i < launch_rows; ++i) one_hot.row(i)[first + i] = 1;
    tester.backend.write_rows(one_hot.values, *in);
    tester.poison(*out, launch_rows);
    tester.run(plain_step(launch_rows), [&](Operations& ops) { ops.project(*in, *matrix, *out); });
    const Table columns = tester.read(*out, launch_rows);
    for (int i = 0; i < launch_rows; ++i) {
      for (int row = 0; row < view.rows; ++row) weights.row(row)[first + i] = columns.row(i)[row];
    }
  }
  return weights;
}

Table embed(Tester& tester, const Matrix& table, int cols, const std::vector<int>& tokens) {
  const int count = static_cast<int>(tokens.size());
  const auto residual = tester.backend.make_rows(RowsKind::kFloat, count, cols);
  tester.poison(*residual, count);
  Step step = plain_step(count);
  step.tokens = tokens;
  tester.run(step, [&](Operations& ops) { ops.embed(table, *residual); });
  return tester.read(*residual, count);
}

void expect_weights(Tester& tester, const std::string& rule, const Table& got, const MatrixView& view) {
  Table expected = dequantize(view);
  if (view.type == DType::kFp8 && view.scales.data == nullptr && tester.precision.quantizes_inputs(view)) {
    // Beside FP8 activations the NaN codes read as the largest numbers.
    for (float& value : expected.values)
      value = std::clamp(value / view.tensor_scale, -kE4m3Max, kE4m3Max) * view.tensor_scale;
  }
  const bool is_exact = is_exact_in_bf16(view);
  const double tolerance = is_exact || tester.precision.weight == 0 ? 1e-5 : 0x1p-7;
  // Where an offset cancels a scaled level, the error goes with the size of a typical weight.
  const double floor = is_exact ? 0 : 2 / std::sqrt(view.cols);
  Mismatches mismatches;
  for (int row = 0; row < view.rows; ++row) {
    for (int col = 0; col < view.cols; ++col) {
      const float value = expected.row(row)[col];
      const bool is_close = std::abs(got.row(row)[col] - value) <= tolerance * (std::abs(value) + floor);
      if (!is_close) mismatches.add(row, col, got.row(row)[col], value);
    }
  }
  if (mismatches.rows() > 0) tester.report(rule, "wrong weights: " + mismatches.describe());
}

Table check_gemm_reads(Tester& tester, const MatrixView& view) {
  const Table few = weights_by_gemm(tester, view, 8);
  const Table many = weights_by_gemm(tester, view, view.cols);
  expect_weights(tester, "reference, m=8", few, view);
  expect_weights(tester, fmt::format("reference, m={}", view.cols), many, view);
  tester.expect_same("row identity", many, few);
  return many;
}

void check_embed_reads(Tester& tester, const MatrixView& view) {
  const auto table = tester.backend.make_matrix({{view}});
  std::vector<int> all(view.rows);
  std::iota(all.begin(), all.end(), 0);
  const Table rows = embed(tester, *table, view.cols, all);
  expect_weights(tester, "reference, embed", rows, view);
  for (const int count : {1, 5, 17, 300}) {
    const std::vector<int> tokens = tester.random.indices(count, view.rows);
    tester.expect_same(fmt::format("row identity, embed, m={}", count), embed(tester, *table, view.cols, tokens),
                       rows.gather(tokens));
  }
}

void check_changed_weight(Tester& tester, Weights& weights, const Table& before) {
  const Table stored_before = dequantize(weights.view);
  const int row = tester.random.below(weights.view.rows);
  // Byte 19 holds codes, or a float's sign and exponent, in every format.
  weights.data[row * row_bytes(weights.view.type, weights.view.cols) + 19] ^= 0x85;
  const Table stored_after = dequantize(weights.view);
  const Table after = weights_by_gemm(tester, weights.view, weights.view.cols);
  Mismatches mismatches;
  for (int at = 0; at < std::ssize(after.values); ++at) {
    const bool should_move = stored_after.values[at] != stored_before.values[at];
    if (should_move == (after.values[at] != before.values[at])) continue;
    mismatches.add(at / after.width, at % after.width, after.values[at], stored_after.values[at]);
  }
  if (mismatches.rows() > 0)
    tester.report("can fail", "a changed weight moved other outputs: " + mismatches.describe());
}

// NVFP4 gets all 127 scales, zero and subnormals included. FP8 gets every value, the two NaN codes included.
void use_every_code(Weights& weights) {
  constexpr int kScaleCodes = 127;
  if (weights.view.type == DType::kFp8) {
    for (size_t at = 0; at < weights.data.size(); ++at) weights.data[at] = static_cast<uint8_t>(at + at / kCols);
  } else if (weights.view.type == DType::kNvfp4Planes) {
    for (size_t at = 0; at < weights.scales.size(); ++at) weights.scales[at] = at % kScaleCodes;
  } else {
    // GGUF has one more, 0x7F, which reads as zero.
    for (size_t at = 0; at < weights.data.size() / Nvfp4::kBytes * 4; ++at) {
      weights.data[at / 4 * Nvfp4::kBytes + at % 4] = (at + at / 128) % (kScaleCodes + 1);
    }
  }
}

void add_every_code(Cases& cases, const char* name, int bits) {
  const auto body = [name](Tester& tester) {
    Weights weights(weight_format(name), kRows, kCols, tester.random);
    use_every_code(weights);
    check_gemm_reads(tester, weights.view);
    check_embed_reads(tester, weights.view);
  };
  const std::string option = bits < 16 ? fmt::format(" a{}", bits) : "";
  cases.push_back(
      {.name = fmt::format("weights {} every code{}", name, option), .body = body, .activation_bits = bits});
}

}  // namespace

void add_weight_cases(Cases& cases) {
  for (const WeightFormat& format : weight_formats()) {
    // Act-order comes from a matrix's inputs, which an embedding does not have.
    if (!format.has_act_order) {
      cases.push_back(
          {fmt::format("embed {} {}x{}", format.name, kRows, kCols),
           [&format](Tester& tester) { check_embed_reads(tester, Weights(format, kRows, kCols, tester.random).view); },
           false, true});
    }
    cases.push_back({fmt::format("weights {} {}x{}", format.name, kRows, kCols), [&format](Tester& tester) {
                       Weights weights(format, kRows, kCols, tester.random);
                       check_changed_weight(tester, weights, check_gemm_reads(tester, weights.view));
                     }});
  }
  for (const char* name : {"NVFP4", "NVFP4_PLANES", "FP8"}) add_every_code(cases, name, 16);
  add_every_code(cases, "FP8", 8);
  cases.push_back({.name = "weights FP8_BLOCK a8",
                   .body =
                       [](Tester& tester) {
                         Weights weights(weight_format("FP8_BLOCK"), kRows, kCols, tester.random);
                         check_embed_reads(tester, weights.view);
                         check_changed_weight(tester, weights, check_gemm_reads(tester, weights.view));
                       },
                   .activation_bits = 8});
  for (const char* name : {"NVFP4", "NVFP4_PLANES"}) add_every_code(cases, name, 4);
}

}  // namespace lockstep::check
