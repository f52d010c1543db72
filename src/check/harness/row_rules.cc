#include "check/harness/row_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace lockstep::check {
namespace {

constexpr std::array kLaunchRows = {2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 100, 129, 176, 300, 512, 700, 2048};
constexpr std::array kQuickLaunchRows = {2, 9, 33, 100, 300};
// Past this, poisoning takes long and adds little: what the last launch left is wrong for this one too.
constexpr int kMostPoisonedValues = 1 << 19;

using Tables = std::vector<Table>;

Tables gather_inputs(const RowOperation& operation, std::span<const int> picks) {
  Tables inputs;
  for (const RowOperation::Input& input : operation.inputs) inputs.push_back(input.pool.gather(picks));
  return inputs;
}

// With adapters, each row is a sequence of its own.
Step step_of(const RowOperation& operation, std::span<const int> picks) {
  Step step = plain_step(static_cast<int>(picks.size()));
  if (operation.adapters == 0) return step;
  step.sequences.clear();
  for (int row = 0; row < std::ssize(picks); ++row) {
    step.sequences.push_back({.first_row = row, .rows = 1, .adapter = picks[row] % (operation.adapters + 1)});
  }
  return step;
}

Tables launch(Tester& tester, const RowOperation& operation, std::span<const int> picks, const Tables& inputs) {
  const int count = inputs.front().rows();
  for (const RowOperation::Output& output : operation.outputs) {
    tester.poison(*output.rows, std::clamp(kMostPoisonedValues / output.rows->width, 1, count));
  }
  for (size_t i = 0; i < inputs.size(); ++i) tester.backend.write_rows(inputs[i].values, *operation.inputs[i].rows);
  tester.run(step_of(operation, picks), operation.program);
  Tables outputs;
  for (const RowOperation::Output& output : operation.outputs) outputs.push_back(tester.read(*output.rows, count));
  return outputs;
}

std::string label(std::string_view rule, int count, const RowOperation::Output& output) {
  return fmt::format("{}, m={}{}{}", rule, count, output.name.empty() ? "" : ", ", output.name);
}

Tables launch_each_alone(Tester& tester, const RowOperation& operation) {
  Tables alone;
  for (const RowOperation::Output& output : operation.outputs) alone.emplace_back(0, output.rows->width);
  for (int pick = 0; pick < kPoolRows; ++pick) {
    const Tables outputs = launch(tester, operation, {&pick, 1}, gather_inputs(operation, {&pick, 1}));
    for (size_t i = 0; i < alone.size(); ++i) alone[i].append(outputs[i].values);
  }
  for (size_t i = 0; i < alone.size(); ++i) {
    const RowOperation::Output& output = operation.outputs[i];
    tester.expect_close(label("reference", 1, output), alone[i], output.expected, output.limit);
  }
  return alone;
}

void check_launch(Tester& tester, const RowOperation& operation, const Tables& alone, int count) {
  const std::vector<int> picks = tester.random.indices(count, kPoolRows);
  const Tables outputs = launch(tester, operation, picks, gather_inputs(operation, picks));
  for (size_t i = 0; i < outputs.size(); ++i) {
    const RowOperation::Output& output = operation.outputs[i];
    BitComparison identity;
    for (int row = 0; row < count; ++row) identity.add(row, outputs[i].row(row), alone[i].row(picks[row]));
    tester.expect(label("row identity", count, output), identity);
    // Equal bits have an equal error. Otherwise this tells which of the two is wrong.
    if (identity.mismatches().rows() > 0) {
      tester.expect_close(label("reference", count, output), outputs[i], output.expected.gather(picks), output.limit);
    }
  }
}

void check_repeat_and_control(Tester& tester, const RowOperation& operation, int count) {
  const std::vector<int> picks = tester.random.indices(count, kPoolRows);
  Tables inputs = gather_inputs(operation, picks);
  const Table first = launch(tester, operation, picks, inputs).back();
  const RowOperation::Output& output = operation.outputs.back();
  tester.expect_same(label("repeatable", count, output), launch(tester, operation, picks, inputs).back(), first);

  const int moved = tester.random.below(count);
  const std::span<float> row = inputs.front().row(moved);
  float& largest = *std::max_element(row.begin(), row.end());
  largest = -64 * largest;
  Table changed = launch(tester, operation, picks, inputs).back();
  ErrorComparison control(output.limit);
  control.add(moved, changed.row(moved), output.expected.row(picks[moved]));
  if (control.passes()) tester.report(label("can fail", count, output), "a changed input went unnoticed");
  std::copy_n(first.row(moved).begin(), first.width, changed.row(moved).begin());
  tester.expect_same(label(fmt::format("can fail, rows other than {}", moved), count, output), changed, first);
}

}  // namespace

int most_rows(const Tester& tester, int widest_row) {
  if (tester.is_full) return widest_row <= 2048 ? 2048 : 700;
  return tester.is_quick ? 300 : 129;
}

Rows& RowOperation::normalized_output(int width) {
  const MatrixSource source{{next_weights_.emplace(weight_format("BF16"), 96, width, tester_.random).view}};
  tester_.is_supported({.matrices = {&source}});
  next_matrix_ = tester_.backend.make_matrix(source);
  return *(normalized_ = &rows(RowsKind::kNormalized, width));
}

void RowOperation::expect_residual(Rows& residual, const Table& sum, double limit, const NormWeights& norm,
                                   double next_limit) {
  expect(residual, sum, limit, "residual");
  const Table next = oracle::project(norm.apply(sum), {{next_weights_->view}});
  expect(rows(RowsKind::kFloat, next.width), next, next_limit, "next GEMM");
}

void RowOperation::check(const StepProgram& body) {
  program = [this, body](Operations& ops) {
    body(ops);
    if (normalized_ != nullptr) ops.project(*normalized_, *next_matrix_, *outputs.back().rows);
  };
  // What lies past the last row must not reach the results.
  for (const Input& input : inputs) tester_.poison(*input.rows, std::min(capacity_, 64));
  const Tables alone = launch_each_alone(tester_, *this);
  for (const int count : tester_.is_quick ? std::span<const int>(kQuickLaunchRows) : kLaunchRows) {
    if (count <= capacity_) check_launch(tester_, *this, alone, count);
  }
  if (capacity_ > kLaunchRows.back()) check_launch(tester_, *this, alone, capacity_);
  if (!tester_.is_quick) check_repeat_and_control(tester_, *this, 7);
  if (tester_.is_full) check_repeat_and_control(tester_, *this, std::min(capacity_, 70));
}

}  // namespace lockstep::check
