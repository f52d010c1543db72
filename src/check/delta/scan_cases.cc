// The delta rule's bare recurrence as a back end serves it, with a state that goes in and comes out. The layer is set
// up to show it: the convolution passes the current token, the output's norm and gate do nothing, and each input is
// chosen to come out of its activation as a wanted value. Inputs are BF16, so values are met only to that precision,
// and one below SiLU's minimum is mirrored.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "check/delta/delta.h"
#include "formats/scalars.h"

namespace lockstep::check {
namespace {

using oracle::HeadScan;
using oracle::HeadTokens;

constexpr int kSize = kScanHeadSize;
constexpr double kFloatLimit = 1e-5;
constexpr double kValueLimit = 1e-4;
constexpr float kSaturated = 32;  // its sigmoid is 1, and that of its negative as good as 0
constexpr float kHugeRms = 0x1p20F;
const float kQueryScale = 1 / std::sqrt(float{kSize});

// The inverse of SiLU, by Newton's method.
float before_silu(float wanted) {
  constexpr float kLowest = -0.27F;
  const float y = wanted < kLowest ? -wanted : wanted;
  float x = y + std::min(y, 0.28F);
  for (int round = 0; round < 4; ++round) {
    const float sigmoid = 1 / (1 + std::exp(-x));
    x -= (x * sigmoid - y) / (sigmoid * (1 + x * (1 - sigmoid)));
  }
  return x;
}

// The layer divides by sqrt(length^2 + 1e-6), so tiny inputs give rows shorter than 1.
void encode_direction(std::span<const float> wanted, float scale, std::span<float> inputs) {
  const float square = std::inner_product(wanted.begin(), wanted.end(), wanted.begin(), 0.0F) * scale * scale;
  const float factor = scale * 1e-3F / std::sqrt(std::max(1 - square, 1e-4F));
  for (int i = 0; i < kSize; ++i) inputs[i] = before_silu(wanted[i] * factor);
}

// Token i has the i-th unit vector as its query and its key, and nothing decays.
HeadTokens row_by_row(const Table& values, float beta, int decays) {
  HeadTokens tokens{{kSize, kSize}, {kSize, kSize}, values, {kSize, decays}, {kSize, 1, beta}};
  for (int i = 0; i < kSize; ++i) {
    tokens.queries.row(i)[i] = kQueryScale;
    tokens.keys.row(i)[i] = 1;
  }
  return tokens;
}

oracle::DeltaLayer transparent_layer(const ScanCase& setup) {
  const DeltaShape shape{setup.heads, setup.heads, kSize, false, setup.per_channel ? kSize : 0};
  std::vector<float> conv(size_t{kConvTaps} * shape.conv_width());
  for (size_t tap = kConvTaps - 1; tap < conv.size(); tap += kConvTaps) conv[tap] = 1;
  return {shape,
          conv,
          std::vector<float>(setup.heads, -1),
          std::vector<float>(oracle::DeltaLayout(shape).decays),
          std::vector<float>(kSize, setup.per_channel ? kHugeRms : kHugeRms / kSaturated),
          kHugeRms * kHugeRms};
}

Table encode(const DeltaShape& shape, const std::vector<HeadTokens>& tokens) {
  const oracle::DeltaLayout columns(shape);
  const auto bounded = [](float x) { return std::clamp(x, -kSaturated, kSaturated); };
  Table inputs(tokens[0].count(), columns.width, kSaturated);
  parallel_for(inputs.rows(), [&](int64_t task) {
    const int token = static_cast<int>(task);
    const std::span<float> row = inputs.row(token);
    for (int head = 0; head < shape.value_heads; ++head) {
      const HeadTokens& wanted = tokens[head];
      const auto part = [&](int index) {
        return row.subspan(size_t{kSize} * (index * shape.value_heads + head), kSize);
      };
      encode_direction(wanted.queries.row(token), 1 / kQueryScale, part(0));
      encode_direction(wanted.keys.row(token), 1, part(1));
      std::ranges::transform(wanted.values.row(token), part(2).begin(), before_silu);
      std::ranges::transform(wanted.log_decays.row(token), &row[columns.first_a + head * wanted.log_decays.width],
                             [&](float g) { return bounded(std::log(std::expm1(std::abs(g)))); });
      const float beta = wanted.betas.values[token];
      row[columns.first_b + head] = bounded(std::log(beta / (1 - beta)));
    }
    for (float& value : row) value = round_to_bf16(value);
  });
  return inputs;
}

Table serve(Tester& tester, const TestDelta& layer, const Table& inputs, int position, Cache& cache) {
  const DeltaShape& shape = layer.host.shape;
  const int width = shape.projected_width();
  const auto rows = [&](int first, int count) {
    return tester.rows_from(RowsKind::kActivation, inputs.columns(first, count));
  };
  const auto projected = rows(0, width);
  const auto gates = shape.has_channel_decay() ? rows(width, inputs.width - width) : nullptr;
  const auto out = tester.backend.make_rows(RowsKind::kActivation, inputs.rows(), shape.output_width());
  tester.poison(*out, inputs.rows());
  Step step = plain_step(inputs.rows());
  step.sequences[0].position = position;
  tester.run(step, [&](Operations& ops) {
    if (gates != nullptr) return ops.channel_delta_rule(*projected, *gates, layer.weights, cache, *out);
    ops.delta_rule(*projected, layer.weights, cache, *out);
  });
  return tester.read(*out, inputs.rows());
}

// A report's rows are heads.
void expect_scans(Tester& tester, int length, const std::vector<HeadScan>& got, const std::vector<HeadScan>& expected,
                  bool bounds_each_value) {
  for (const auto part : {&HeadScan::outputs, &HeadScan::state}) {
    const std::string name = fmt::format("reference, T={}, {}", length, part == &HeadScan::state ? "state" : "outputs");
    ErrorComparison comparison(tester.precision.delta_rule);
    double worst = 0;
    for (int head = 0; head < std::ssize(got); ++head) {
      const std::vector<float>& values = (got[head].*part).values;
      const std::vector<float>& wanted = (expected[head].*part).values;
      comparison.add(head, values, wanted);
      for (size_t i = 0; i < values.size(); ++i) worst = std::max(worst, std::abs(double{values[i]} - wanted[i]));
    }
    tester.expect(name, comparison);
    if (bounds_each_value && worst >= kValueLimit) {
      tester.report(name, fmt::format("a value is off by {:.1e}, limit {:.1e}", worst, kValueLimit));
    }
  }
}

// Three steps: tokens that write each head's state row by row, the problem's own, and tokens that read the state out.
void check_scan(Tester& tester, const ScanCase& setup, const TestDelta& layer, int length) {
  const ScanProblem problem(tester.random, setup, length);
  const DeltaShape& shape = layer.host.shape;
  const int decays = setup.per_channel ? kSize : 1;
  std::vector<HeadTokens> writing;
  for (const Table& state : problem.states) writing.push_back(row_by_row(state, 1, decays));
  const std::vector<HeadTokens> reading(setup.heads, row_by_row({kSize, kSize}, 0, decays));
  const std::vector<Table> inputs = {encode(shape, writing), encode(shape, problem.tokens), encode(shape, reading)};
  const auto cache = tester.backend.make_cache({.delta_layers = {shape}}, {.slots = 1});
  serve(tester, layer, inputs[0], 0, *cache);
  const Table outputs = serve(tester, layer, inputs[1], kSize, *cache);
  const Table read_out = serve(tester, layer, inputs[2], kSize + length, *cache);

  std::vector<HeadScan> served(setup.heads);
  std::vector<HeadScan> expected(setup.heads);  // from the values that the layer really met
  parallel_for(setup.heads, [&](int64_t task) {
    const int head = static_cast<int>(task);
    const auto met = [&](int step) { return oracle::head_tokens(inputs[step], layer.host, head); };
    const Table written = oracle::scan_in_order<double>(met(0), {kSize, kSize}).state;
    expected[head] = oracle::scan_in_order<double>(met(1), written);
    served[head] = {outputs.columns(head * kSize, kSize), read_out.columns(head * kSize, kSize)};
    const float query = met(2).queries.values[0];
    for (float& value : served[head].state.values) value /= query;
  });
  // Only back ends that scan in FP32 are held to the bound for each value.
  const bool bounds_each_value = setup.inputs == ScanInputs::kSmall && tester.precision.delta_rule <= kFloatLimit;
  expect_scans(tester, length, served, expected, bounds_each_value);
}

}  // namespace

void add_delta_scan_cases(Cases& cases, bool is_full) {
  for (const bool per_channel : {false, true}) {
    for (const ScanInputs inputs : {ScanInputs::kSmall, ScanInputs::kCorrelated, ScanInputs::kStrong}) {
      const ScanCase setup{inputs, per_channel, is_full ? 32 : 1};
      cases.push_back({"delta_rule served " + setup.name(), [=](Tester& tester) {
                         const TestDelta layer(tester.backend, transparent_layer(setup), 0);
                         for (const int length : kScanLengths) check_scan(tester, setup, layer, length);
                       }});
    }
  }
}

}  // namespace lockstep::check
