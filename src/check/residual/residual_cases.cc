// Branches and hyper-connections, and the FP32 and grouped GEMMs.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "check/harness/row_rules.h"

namespace lockstep::check {
namespace oracle {
namespace {

using Square = std::array<std::array<double, kStreams>, kStreams>;

Square divide_rows(Square square, double epsilon) {
  for (auto& row : square) {
    double sum = epsilon;
    for (const double entry : row) sum += entry;
    for (double& entry : row) entry /= sum;
  }
  return square;
}

Square transposed(const Square& square) {
  Square result{};
  for (int i = 0; i < kStreams * kStreams; ++i) result[i % kStreams][i / kStreams] = square[i / kStreams][i % kStreams];
  return result;
}

Square balanced(Square square, double epsilon, int rounds) {
  for (auto& row : square) {
    for (double& entry : row) entry = std::exp(entry);
  }
  square = divide_rows(square, 0);
  for (auto& row : square) {
    for (double& entry : row) entry += epsilon;
  }
  for (int round = 0; round < rounds; ++round) {
    if (round > 0) square = divide_rows(square, epsilon);
    square = transposed(divide_rows(transposed(square), epsilon));
  }
  return square;
}

Table scale(Table rows, double factor) {
  for (float& value : rows.values) value = static_cast<float>(value * factor);
  return rows;
}

Table soft_cap(Table rows, double cap) {
  for (float& value : rows.values) value = static_cast<float>(cap * std::tanh(value / cap));
  return rows;
}

// `base` stands for the vector that `weights` names.
Table mixing(const Table& logits, const Table& streams, const MixingWeights& weights, std::span<const float> base) {
  Table result(logits.rows(), kMixingWidth);
  for (int token = 0; token < logits.rows(); ++token) {
    const Doubles values = widen(streams.row(token));
    const double rms = std::sqrt(dot(values, values) / streams.width + weights.norm_epsilon);
    const auto term = [&](int part, int i) {
      const int at = part * kStreams + i;
      return logits.row(token)[at] / rms * weights.scales.at(part) + base[at];
    };
    const std::span<float> out = result.row(token);
    for (int i = 0; i < kStreams; ++i) {
      out[i] = static_cast<float>(sigmoid(term(0, i)) + weights.epsilon);
      out[kStreams + i] = static_cast<float>(2 * sigmoid(term(1, i)));
    }
    Square square{};
    for (int i = 0; i < kStreams * kStreams; ++i) square[i / kStreams][i % kStreams] = term(2, i);
    square = balanced(square, weights.epsilon, weights.rounds);
    for (int i = 0; i < kStreams * kStreams; ++i) {
      out[2 * kStreams + i] = static_cast<float>(square[i / kStreams][i % kStreams]);
    }
  }
  return result;
}

Table gather_streams(const Table& streams, const Table* mixing) {
  Table out(streams.rows(), streams.width / kStreams);
  for (int token = 0; token < out.rows(); ++token) {
    for (int column = 0; column < out.width; ++column) {
      double sum = 0;
      for (int i = 0; i < kStreams; ++i) {
        sum +=
            (mixing != nullptr ? mixing->row(token)[i] : 1.0 / kStreams) * streams.row(token)[i * out.width + column];
      }
      out.row(token)[column] = static_cast<float>(sum);
    }
  }
  return out;
}

Table scatter_streams(const Table& branch, const Table* mixing, const Table& streams) {
  Table out(0, kStreams * branch.width);
  for (int token = 0; token < branch.rows(); ++token) {
    for (int to = 0; to < kStreams; ++to) {
      for (int column = 0; column < branch.width; ++column) {
        double sum = branch.row(token)[column];
        if (mixing != nullptr) sum *= mixing->row(token)[kStreams + to];
        for (int from = 0; mixing != nullptr && from < kStreams; ++from) {
          const double share = mixing->row(token)[2 * kStreams + from * kStreams + to];
          sum += share * streams.row(token)[from * branch.width + column];
        }
        out.values.push_back(static_cast<float>(sum));
      }
    }
  }
  return out;
}

}  // namespace
}  // namespace oracle

namespace {

using enum RowsKind;

// These operations are FP32 on every back end.
constexpr double kFloatLimit = 3e-6;
constexpr double kMixingLimit = 1e-5;

Table wide_floats(Tester& tester, int width) {
  return tester.random.with_low_bits(tester.random.wide_table(kPoolRows, width));
}

// Rows of all sizes, the first so small that a norm's epsilon matters.
Table uneven_floats(Tester& tester, int width) {
  Table pool = tester.random.uneven_table(kPoolRows, width);
  std::copy_n(tester.random.normal_table(1, width, 1e-3F).values.begin(), width, pool.values.begin());
  return tester.random.with_low_bits(std::move(pool));
}

Table unit_weights(Tester& tester, int outputs, int inputs) {
  return tester.random.normal_table(outputs, inputs, 1 / std::sqrt(static_cast<float>(inputs)));
}

struct TestMixing {
  TestMixing(Tester& tester, int rounds, float epsilon)
      : base(tester.random.uniform_vector(kMixingWidth, -2, 2)),
        vector(tester.backend.make_vector(base)),
        weights{vector.get(), {0.7F, 1.2F, 1.9F}, 1e-5F, epsilon, rounds} {}

  std::vector<float> base;
  std::unique_ptr<Vector> vector;
  MixingWeights weights;
};

void expect_each_close(Tester& tester, const Table& got, const Table& expected) {
  Mismatches outside;
  for (int i = 0; i < std::ssize(got.values); ++i) {
    const bool is_close = std::abs(got.values[i] - expected.values[i]) <= 1e-5 * (1 + std::abs(expected.values[i]));
    if (!is_close) outside.add(i / got.width, i % got.width, got.values[i], expected.values[i]);
  }
  if (outside.rows() > 0) tester.report("reference, each value within 1e-5", outside.describe());
}

void check_project_floats(Tester& tester, int outputs, int inputs) {
  const Table weights = tester.random.with_low_bits(unit_weights(tester, outputs, inputs));
  const auto matrix = tester.backend.make_vector(weights.values);
  const Table pool = wide_floats(tester, inputs);
  const Table expected = oracle::project_groups(pool, {1, outputs, inputs}, weights.values);
  RowOperation operation(tester, most_rows(tester, 0));
  Rows& in = operation.input(kFloat, pool);
  Rows& out = operation.output(kFloat, expected, kFloatLimit);
  operation.check([&](Operations& ops) { ops.project_floats(in, *matrix, out); });
  tester.backend.write_rows(pool.values, in);
  tester.run(plain_step(kPoolRows), operation.program);
  expect_each_close(tester, tester.read(out, kPoolRows), expected);
}

void check_project_groups(Tester& tester, GroupShape shape, int width) {
  if (!tester.is_supported({.groups = {shape}}, shape.inputs % 64 != 0)) return;
  const Table weights = unit_weights(tester, shape.groups * shape.outputs, shape.inputs);
  const auto matrix = tester.backend.make_grouped(shape, weights.values);
  Table pool = tester.random.uneven_table(kPoolRows, width);
  // Columns that no group reads get a value that would spoil any sum. It is negative because the control changes a
  // row's highest value.
  for (int i = 0; i < std::ssize(pool.values); ++i) {
    const int place = i % width - shape.first_input;
    const bool is_read = place >= 0 && place < shape.groups * shape.input_stride;
    if (!is_read || place % shape.input_stride >= shape.inputs) pool.values[i] = -4096;
  }
  RowOperation operation(tester, most_rows(tester, weights.rows()));
  const Rows& in = operation.input(kActivation, pool);
  Rows& out = operation.output(kActivation, oracle::project_groups(pool, shape, weights.values),
                               tester.precision.rounded_sums());
  operation.check([&](Operations& ops) { ops.project_groups(in, *matrix, out); });
}

void check_scale(Tester& tester, int width) {
  constexpr float kFactor = 73.5F;
  const Table pool = uneven_floats(tester, width);
  RowOperation operation(tester, most_rows(tester, width));
  Rows& rows = operation.expect(operation.input(kFloat, pool), oracle::scale(pool, kFactor), kFloatLimit);
  operation.check([&](Operations& ops) { ops.scale(rows, kFactor); });
}

void check_soft_cap(Tester& tester, int width) {
  constexpr float kCap = 30;
  Table pool = uneven_floats(tester, width);
  pool.values.back() = -1e30F;
  RowOperation operation(tester, width > (1 << 16) ? 9 : most_rows(tester, width));
  Rows& rows = operation.expect(operation.input(kFloat, pool), oracle::soft_cap(pool, kCap), kFloatLimit);
  operation.check([&](Operations& ops) { ops.soft_cap(rows, kCap); });
}

void check_merge_branches(Tester& tester, int width) {
  const NormWeights norm = tester.make_norm(width);
  const NormWeights other_norm = tester.make_norm(width);
  const Table branches = uneven_floats(tester, width);
  const Table others = uneven_floats(tester, width);
  RowOperation operation(tester, most_rows(tester, width));
  Rows& branch = operation.input(kFloat, branches);
  const Rows& other = operation.input(kFloat, others);
  operation.expect(branch, oracle::add(norm.apply(branches), other_norm.apply(others)), kFloatLimit);
  operation.check([&](Operations& ops) { ops.merge_branches(branch, norm.norm(), other, other_norm.norm()); });
}

void check_add_branch(Tester& tester, int width) {
  constexpr float kFactor = 0.37F;
  RowOperation operation(tester, most_rows(tester, width));
  const NormWeights norm = tester.make_norm(width);
  Rows& normalized = operation.normalized_output(width);
  const NormWeights branch_norm = tester.make_norm(width);
  const Table branches = uneven_floats(tester, width);
  const Table before = wide_floats(tester, width);
  const Rows& branch = operation.input(kFloat, branches);
  Rows& residual = operation.input(kFloat, before);
  const Table sum = oracle::scale(oracle::add(branch_norm.apply(branches), before), kFactor);
  operation.expect_residual(residual, sum, kFloatLimit, norm, tester.precision.rounded_sums());
  operation.check(
      [&](Operations& ops) { ops.add_branch(branch, branch_norm.norm(), residual, kFactor, norm.norm(), normalized); });
}

// Few rounds and a large epsilon show what twenty rounds would hide: their number, their order, and each epsilon.
void check_gather_streams(Tester& tester, int width, int rounds) {
  RowOperation operation(tester, most_rows(tester, kStreams * width));
  const NormWeights norm = tester.make_norm(width);
  Rows& normalized = operation.normalized_output(width);
  const TestMixing layer(tester, rounds, rounds < 20 ? 0.01F : 1e-6F);
  const Table pool = uneven_floats(tester, kStreams * width);
  const Table logits = oracle::project_groups(pool, {1, kMixingWidth, pool.width},
                                              unit_weights(tester, kMixingWidth, pool.width).values);
  const Table mixings = oracle::mixing(logits, pool, layer.weights, layer.base);
  const Rows& streams = operation.input(kFloat, pool);
  Rows& mixing = operation.expect(operation.input(kFloat, logits), mixings, kMixingLimit, "mixing");
  Rows& residual = operation.rows(kFloat, width);
  operation.expect_residual(residual, oracle::gather_streams(pool, &mixings), kMixingLimit, norm,
                            tester.precision.rounded_sums());
  operation.check(
      [&](Operations& ops) { ops.gather_streams(streams, &layer.weights, mixing, residual, norm.norm(), normalized); });
}

// A GEMM then overwrites the branch, which a back end that puts off the scatter must not let it do first.
void check_scatter_streams(Tester& tester, int width) {
  const Weights weights(weight_format("BF16"), width, 64, tester.random);
  const auto matrix = tester.backend.make_matrix({{weights.view}});
  const Table branches = wide_floats(tester, width);
  const Table pool = wide_floats(tester, kStreams * width);
  const Table mixings = tester.random.uniform_table(kPoolRows, kMixingWidth, 0, 1);
  RowOperation operation(tester, most_rows(tester, pool.width));
  Rows& branch = operation.input(kFloat, branches);
  Rows& streams = operation.input(kFloat, pool);
  const Rows& mixing = operation.input(kFloat, mixings);
  const Rows& in = operation.input(kActivation, tester.random.wide_table(kPoolRows, weights.view.cols));
  operation.expect(streams, oracle::scatter_streams(branches, &mixings, pool), kFloatLimit);
  operation.check([&](Operations& ops) {
    ops.scatter_streams(branch, &mixing, streams);
    ops.project(in, *matrix, branch);
  });
}

enum class Junction : uint8_t { kFirst, kBetween, kLast };

// What a model runs before its first sublayer, between two, and after its last. A back end may fuse these.
void check_junction(Tester& tester, int width, Junction junction) {
  RowOperation operation(tester, most_rows(tester, kStreams * width));
  const NormWeights norm = tester.make_norm(width);
  Rows& normalized = operation.normalized_output(width);
  const TestMixing layer(tester, 20, 1e-6F);
  const Table weights = tester.random.with_low_bits(unit_weights(tester, kMixingWidth, kStreams * width));
  const auto matrix = tester.backend.make_vector(weights.values);
  const bool is_first = junction == Junction::kFirst;
  const bool is_last = junction == Junction::kLast;

  const Table branches = wide_floats(tester, width);
  const Table pool = wide_floats(tester, weights.width);
  const Table earlier = tester.random.uniform_table(kPoolRows, kMixingWidth, 0, 1);
  const Table scattered = oracle::scatter_streams(branches, is_first ? nullptr : &earlier, pool);
  const Table logits = oracle::project_groups(scattered, {1, kMixingWidth, pool.width}, weights.values);
  const Table mixings = is_last ? earlier : oracle::mixing(logits, scattered, layer.weights, layer.base);
  const Table sum = oracle::gather_streams(scattered, is_last ? nullptr : &mixings);
  const Rows& branch = operation.input(kFloat, branches);
  Rows& mixing = operation.input(kFloat, earlier);
  Rows& streams = is_first ? operation.rows(kFloat, pool.width) : operation.input(kFloat, pool);
  Rows& residual = operation.rows(kFloat, width);
  operation.expect(streams, scattered, kFloatLimit, "streams");
  operation.expect(mixing, mixings, kMixingLimit, "mixing");
  operation.expect_residual(residual, sum, kMixingLimit, norm, tester.precision.rounded_sums());
  operation.check([&](Operations& ops) {
    ops.scatter_streams(branch, is_first ? nullptr : &mixing, streams);
    if (!is_last) ops.project_floats(streams, *matrix, mixing);
    ops.gather_streams(streams, is_last ? nullptr : &layer.weights, mixing, residual, norm.norm(), normalized);
  });
}

template <class... Settings>
Case& add(Cases& cases, std::string name, void (*check)(Tester&, Settings...), Settings... settings) {
  return cases.emplace_back(Case{std::move(name), [=](Tester& tester) { check(tester, settings...); }});
}

Case& add_floats(Cases& cases, int outputs, int inputs) {
  return add(cases, fmt::format("project_floats {}x{}", outputs, inputs), check_project_floats, outputs, inputs);
}

Case& add_groups(Cases& cases, const GroupShape& shape, int width) {
  return add(cases, fmt::format("project_groups {}x{}x{}", shape.groups, shape.outputs, shape.inputs),
             check_project_groups, shape, width);
}

void add_branch_cases(Cases& cases, int width) {
  add(cases, fmt::format("merge_branches {}", width), check_merge_branches, width);
  add(cases, fmt::format("add_branch {}", width), check_add_branch, width);
}

Case& add_connection_cases(Cases& cases, int width, int rounds) {
  add(cases, fmt::format("gather_streams {}, {} rounds", width, rounds), check_gather_streams, width, rounds);
  add(cases, fmt::format("scatter_streams {}", width), check_scatter_streams, width);
  return add(cases, fmt::format("streams between sublayers {}", width), check_junction, width, Junction::kBetween);
}

void add_small_cases(Cases& cases) {
  const size_t first = cases.size();
  add_floats(cases, 24, 256);
  add_floats(cases, 37, 2624).across_variants = true;
  add_groups(cases, {2, 192, 64, 384, 64}, 515);
  add_groups(cases, {3, 128, 128, 0, 192}, 640).across_variants = true;
  add_groups(cases, {3, 20, 24, 5, 30}, 100);
  add(cases, "scale 192", check_scale, 192);
  add(cases, "soft_cap 1003", check_soft_cap, 1003);
  add_branch_cases(cases, 64);
  add_branch_cases(cases, 1088);
  add_connection_cases(cases, 64, 20);
  add_connection_cases(cases, 576, 2).across_variants = true;
  add(cases, "streams before the first sublayer 192", check_junction, 192, Junction::kFirst);
  add(cases, "streams after the last sublayer 192", check_junction, 192, Junction::kLast);
  for (Case& added : std::span(cases).subspan(first)) added.is_quick = true;
}

void add_large_cases(Cases& cases) {
  add_floats(cases, 128, 4096);
  add_floats(cases, 32, 4096);
  add_floats(cases, 24, 8192);
  add_floats(cases, 24, 16384);
  add_groups(cases, {2, 8192, 128, 768, 128}, 1088);
  add_groups(cases, {32, 512, 128, 0, 192}, 6144);
  add_groups(cases, {32, 128, 512, 0, 512}, 16384);
  add_groups(cases, {64, 512, 256, 0, 256}, 20480);
  add_groups(cases, {64, 256, 512, 0, 512}, 32768);
  add(cases, "soft_cap 262144", check_soft_cap, 262144);
  add_branch_cases(cases, 2816);
  add_branch_cases(cases, 5376);
  add_connection_cases(cases, 4096, 20);
}

}  // namespace

void add_residual_cases(Cases& cases, bool is_full) {
  add_small_cases(cases);
  if (is_full) add_large_cases(cases);
}

}  // namespace lockstep::check
