// Branches and hyper-connections, and the FP32 and grouped GEMMs.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "check/harness/row_rules.h"
#include "check/residual/residual.h"

namespace lockstep::check {
namespace {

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

std::unique_ptr<Rows> float_rows(Tester& tester, int capacity, int width) {
  return tester.backend.make_rows(RowsKind::kFloat, capacity, width);
}

Table normalized(const Table& rows, const NormWeights& norm) { return oracle::normalize(rows, norm.values, kEpsilon); }

// The residual and its normalised rows, which can be read only through a GEMM.
struct NormalizedResidual {
  static constexpr int kOutputs = 96;

  NormalizedResidual(Tester& tester, int capacity, int width)
      : tester(tester),
        norm(tester.make_norm(width)),
        weights(weight_format("BF16"), kOutputs, width, tester.random),
        matrix(tester.backend.make_matrix({{weights.view}})),
        residual(float_rows(tester, capacity, width)),
        activations(tester.backend.make_rows(RowsKind::kNormalized, capacity, width)),
        projected(float_rows(tester, capacity, kOutputs)) {}

  void project(Operations& ops) const { ops.project(*activations, *matrix, *projected); }
  void expect(RowOperation& operation, const Table& expected, double limit) const {
    operation.outputs.push_back({"residual", residual.get(), expected, limit});
    operation.outputs.push_back({"next GEMM", projected.get(),
                                 oracle::project(normalized(expected, norm), {{weights.view}}),
                                 std::hypot(tester.precision.sums, tester.precision.activation)});
  }

  Tester& tester;
  NormWeights norm;
  Weights weights;
  std::unique_ptr<Matrix> matrix;
  std::unique_ptr<Rows> residual;
  std::unique_ptr<Rows> activations;
  std::unique_ptr<Rows> projected;
};

struct TestMixing {
  TestMixing(Tester& tester, int rounds, float epsilon)
      : base(tester.random.uniform_vector(kMixingWidth, -2, 2)),
        vector(tester.backend.make_vector(base)),
        weights{vector.get(), {0.7F, 1.2F, 1.9F}, 1e-5F, epsilon, rounds} {}

  std::vector<float> base;
  std::unique_ptr<Vector> vector;
  MixingWeights weights;
};

Table random_mixings(Tester& tester) {
  Table mixings(0, kMixingWidth);
  mixings.append(tester.random.uniform_vector(kPoolRows * kMixingWidth, 0, 1));
  return mixings;
}

void expect_each_close(Tester& tester, const Table& got, const Table& expected) {
  Mismatches outside;
  for (int i = 0; i < std::ssize(got.values); ++i) {
    const bool is_close = std::abs(got.values[i] - expected.values[i]) <= 1e-5 * (1 + std::abs(expected.values[i]));
    if (!is_close) outside.add(i / got.width, i % got.width, got.values[i], expected.values[i]);
  }
  if (outside.rows() > 0) tester.report("reference, each value within 1e-5", outside.describe());
}

void check_project_floats(Tester& tester, int outputs, int inputs) {
  const int capacity = most_rows(tester, 0);
  const Table weights = tester.random.with_low_bits(unit_weights(tester, outputs, inputs));
  const auto matrix = tester.backend.make_vector(weights.values);
  const auto in = float_rows(tester, capacity, inputs);
  const auto out = float_rows(tester, capacity, outputs);
  const Table pool = wide_floats(tester, inputs);
  const Table expected = oracle::project_groups(pool, {1, outputs, inputs}, weights.values);
  const auto program = [&](Operations& ops) { ops.project_floats(*in, *matrix, *out); };
  check_row_rules(tester, {{{in.get(), pool}}, {{"", out.get(), expected, kFloatLimit}}, program});
  tester.backend.write_rows(pool.values, *in);
  tester.run(plain_step(kPoolRows), program);
  expect_each_close(tester, tester.read(*out, kPoolRows), expected);
}

void check_project_groups(Tester& tester, const GroupShape& shape, int width) {
  if (!tester.is_supported({.groups = {shape}}, shape.inputs % 64 != 0)) return;
  const int outputs = shape.groups * shape.outputs;
  const int capacity = most_rows(tester, outputs);
  const Table weights = unit_weights(tester, outputs, shape.inputs);
  const auto matrix = tester.backend.make_grouped(shape, weights.values);
  const auto in = tester.backend.make_rows(RowsKind::kActivation, capacity, width);
  const auto out = tester.backend.make_rows(RowsKind::kActivation, capacity, outputs);
  Table pool = tester.random.uneven_table(kPoolRows, width);
  // What no group reads is loud if it is read, and is never the value that the control changes.
  for (int i = 0; i < std::ssize(pool.values); ++i) {
    const int place = i % width - shape.first_input;
    const bool is_read = place >= 0 && place < shape.groups * shape.input_stride;
    if (!is_read || place % shape.input_stride >= shape.inputs) pool.values[i] = -4096;
  }
  const double limit = std::hypot(tester.precision.sums, tester.precision.activation);
  check_row_rules(tester, {{{in.get(), pool}},
                           {{"", out.get(), oracle::project_groups(pool, shape, weights.values), limit}},
                           [&](Operations& ops) { ops.project_groups(*in, *matrix, *out); }});
}

void check_scale(Tester& tester, int width) {
  constexpr float kFactor = 73.5F;
  const auto rows = float_rows(tester, most_rows(tester, width), width);
  const Table pool = uneven_floats(tester, width);
  check_row_rules(tester, {{{rows.get(), pool}},
                           {{"", rows.get(), oracle::scale(pool, kFactor), kFloatLimit}},
                           [&](Operations& ops) { ops.scale(*rows, kFactor); }});
}

void check_soft_cap(Tester& tester, int width) {
  constexpr float kCap = 30;
  const auto rows = float_rows(tester, width > (1 << 16) ? 9 : most_rows(tester, width), width);
  Table pool = uneven_floats(tester, width);
  pool.values.back() = -1e30F;
  check_row_rules(tester, {{{rows.get(), pool}},
                           {{"", rows.get(), oracle::soft_cap(pool, kCap), kFloatLimit}},
                           [&](Operations& ops) { ops.soft_cap(*rows, kCap); }});
}

void check_merge_branches(Tester& tester, int width) {
  const auto branch = float_rows(tester, most_rows(tester, width), width);
  const auto other = float_rows(tester, branch->capacity, width);
  const NormWeights norm = tester.make_norm(width);
  const NormWeights other_norm = tester.make_norm(width);
  const Table branches = uneven_floats(tester, width);
  const Table others = uneven_floats(tester, width);
  const Table expected = oracle::add(normalized(branches, norm), normalized(others, other_norm));
  check_row_rules(tester,
                  {{{branch.get(), branches}, {other.get(), others}},
                   {{"", branch.get(), expected, kFloatLimit}},
                   [&](Operations& ops) { ops.merge_branches(*branch, norm.norm(), *other, other_norm.norm()); }});
}

void check_add_branch(Tester& tester, int width) {
  constexpr float kFactor = 0.37F;
  const auto branch = float_rows(tester, most_rows(tester, width), width);
  const NormalizedResidual out(tester, branch->capacity, width);
  const NormWeights norm = tester.make_norm(width);
  const Table branches = uneven_floats(tester, width);
  const Table before = wide_floats(tester, width);
  RowOperation operation{{{branch.get(), branches}, {out.residual.get(), before}}, {}, [&](Operations& ops) {
                           ops.add_branch(*branch, norm.norm(), *out.residual, kFactor, out.norm.norm(),
                                          *out.activations);
                           out.project(ops);
                         }};
  out.expect(operation, oracle::scale(oracle::add(normalized(branches, norm), before), kFactor), kFloatLimit);
  check_row_rules(tester, operation);
}

// Few rounds and a large epsilon show what twenty rounds would hide: their number, their order, and each epsilon.
void check_gather_streams(Tester& tester, int width, int rounds) {
  const auto streams = float_rows(tester, most_rows(tester, kStreams * width), kStreams * width);
  const auto mixing = float_rows(tester, streams->capacity, kMixingWidth);
  const NormalizedResidual out(tester, streams->capacity, width);
  const TestMixing layer(tester, rounds, rounds < 20 ? 0.01F : 1e-6F);
  const Table pool = uneven_floats(tester, streams->width);
  const Table logits = oracle::project_groups(pool, {1, kMixingWidth, pool.width},
                                              unit_weights(tester, kMixingWidth, pool.width).values);
  const Table mixings = oracle::mixing(logits, pool, layer.weights, layer.base);
  RowOperation operation{{{streams.get(), pool}, {mixing.get(), logits}},
                         {{"mixing", mixing.get(), mixings, kMixingLimit}},
                         [&](Operations& ops) {
                           ops.gather_streams(*streams, &layer.weights, *mixing, *out.residual, out.norm.norm(),
                                              *out.activations);
                           out.project(ops);
                         }};
  out.expect(operation, oracle::gather_streams(pool, &mixings), kMixingLimit);
  check_row_rules(tester, operation);
}

// A GEMM then overwrites the branch, which a back end that puts off the scatter must not let it do first.
void check_scatter_streams(Tester& tester, int width) {
  const auto streams = float_rows(tester, most_rows(tester, kStreams * width), kStreams * width);
  const auto branch = float_rows(tester, streams->capacity, width);
  const auto mixing = float_rows(tester, streams->capacity, kMixingWidth);
  const Weights weights(weight_format("BF16"), width, 64, tester.random);
  const auto matrix = tester.backend.make_matrix({{weights.view}});
  const auto in = tester.backend.make_rows(RowsKind::kActivation, streams->capacity, weights.view.cols);
  const Table branches = wide_floats(tester, width);
  const Table pool = wide_floats(tester, streams->width);
  const Table mixings = random_mixings(tester);
  check_row_rules(tester, {{{branch.get(), branches},
                            {streams.get(), pool},
                            {mixing.get(), mixings},
                            {in.get(), tester.random.wide_table(kPoolRows, in->width)}},
                           {{"", streams.get(), oracle::scatter_streams(branches, &mixings, pool), kFloatLimit}},
                           [&](Operations& ops) {
                             ops.scatter_streams(*branch, mixing.get(), *streams);
                             ops.project(*in, *matrix, *branch);
                           }});
}

enum class Junction : uint8_t { kFirst, kBetween, kLast };

// What a model runs before its first sublayer, between two, and after its last. A back end may fuse these.
void check_junction(Tester& tester, int width, Junction junction) {
  const auto streams = float_rows(tester, most_rows(tester, kStreams * width), kStreams * width);
  const auto branch = float_rows(tester, streams->capacity, width);
  const auto mixing = float_rows(tester, streams->capacity, kMixingWidth);
  const NormalizedResidual out(tester, streams->capacity, width);
  const TestMixing layer(tester, 20, 1e-6F);
  const Table weights = tester.random.with_low_bits(unit_weights(tester, kMixingWidth, streams->width));
  const auto matrix = tester.backend.make_vector(weights.values);
  const bool is_first = junction == Junction::kFirst;
  const bool is_last = junction == Junction::kLast;

  const Table branches = wide_floats(tester, width);
  const Table pool = wide_floats(tester, streams->width);
  const Table earlier = random_mixings(tester);
  const Table scattered = oracle::scatter_streams(branches, is_first ? nullptr : &earlier, pool);
  const Table logits = oracle::project_groups(scattered, {1, kMixingWidth, streams->width}, weights.values);
  const Table mixings = is_last ? earlier : oracle::mixing(logits, scattered, layer.weights, layer.base);
  RowOperation operation{
      {{branch.get(), branches}, {mixing.get(), earlier}},
      {{"streams", streams.get(), scattered, kFloatLimit}, {"mixing", mixing.get(), mixings, kMixingLimit}},
      [&](Operations& ops) {
        ops.scatter_streams(*branch, is_first ? nullptr : mixing.get(), *streams);
        if (!is_last) ops.project_floats(*streams, *matrix, *mixing);
        ops.gather_streams(*streams, is_last ? nullptr : &layer.weights, *mixing, *out.residual, out.norm.norm(),
                           *out.activations);
        out.project(ops);
      }};
  if (!is_first) operation.inputs.push_back({streams.get(), pool});
  out.expect(operation, oracle::gather_streams(scattered, is_last ? nullptr : &mixings), kMixingLimit);
  check_row_rules(tester, operation);
}

template <class... Settings>
Case& add(Cases& cases, std::string name, void (*check)(Tester&, Settings...), Settings... settings) {
  return cases.emplace_back(Case{std::move(name), [=](Tester& tester) { check(tester, settings...); }});
}

Case& add_floats(Cases& cases, int outputs, int inputs) {
  return add(cases, fmt::format("project_floats {}x{}", outputs, inputs), check_project_floats, outputs, inputs);
}

Case& add_groups(Cases& cases, const GroupShape& shape, int width) {
  return cases.emplace_back(Case{fmt::format("project_groups {}x{}x{}", shape.groups, shape.outputs, shape.inputs),
                                 [=](Tester& tester) { check_project_groups(tester, shape, width); }});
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
