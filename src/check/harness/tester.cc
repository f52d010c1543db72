#include "check/harness/tester.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace lockstep::check {

Table NormWeights::apply(Table rows) const {
  for (int i = 0; i < rows.rows(); ++i) {
    std::ranges::copy(oracle::rms_normalize(oracle::widen(rows.row(i)), values, kEpsilon), rows.row(i).begin());
  }
  return rows;
}

const Vector* Vectors::add(Backend& backend, std::vector<float> values) {
  if (values.empty()) return nullptr;
  std::unique_ptr<Vector> vector = backend.make_vector(values);
  return all_.emplace_back(NormWeights{std::move(values), std::move(vector)}).vector.get();
}

void Vectors::refill(Backend& backend, const Vectors& other) {
  for (size_t i = 0; i < all_.size(); ++i) backend.refill(*all_[i].vector, other.all_.at(i).values);
}

Step plain_step(int rows) {
  return {.tokens = std::vector<TokenId>(rows),
          .sequences = {{.rows = rows}},
          .pages = std::vector<int32_t>(ceil_div(rows, kPageTokens))};
}

Tester::Tester(Backend& backend, CheckSize size, uint64_t seed, CaseResult& result, int activation_bits)
    : backend(backend),
      precision(Precision::of_backend(backend.info(), activation_bits)),
      is_full(size == CheckSize::kFull),
      is_quick(size == CheckSize::kQuick),
      random(seed),
      result_(result) {}

std::unique_ptr<Rows> Tester::rows_from(RowsKind kind, const Table& table) {
  std::unique_ptr<Rows> rows = backend.make_rows(kind, table.rows(), table.width);
  backend.write_rows(table.values, *rows);
  return rows;
}

std::unique_ptr<Rows> Tester::random_rows(RowsKind kind, int count, int width) {
  return rows_from(kind, random.normal_table(count, width));
}

NormWeights Tester::make_norm(int size) {
  NormWeights norm{random.uniform_vector(size, 0.5F, 1.5F)};
  norm.vector = backend.make_vector(norm.values);
  return norm;
}

void Tester::poison(Rows& rows, int count) {
  backend.write_rows(Table(count, rows.width, std::numeric_limits<float>::quiet_NaN()).values, rows);
}

StepResult Tester::run(const Step& step, const StepProgram& program) {
  backend.launch(step, 0, program);
  return backend.collect();
}

Table Tester::read(const Rows& rows, int count) {
  Table table(backend.read_rows(rows), rows.width);
  if (table.rows() != count) fail("the back end gave {} rows where {} were due", table.rows(), count);
  if (recording != nullptr) recording->push_back(table);
  return table;
}

Support Tester::support(Needs needs) const {
  if (needs.hidden == 0) needs.hidden = 256;
  if (needs.vocabulary == 0) needs.vocabulary = 256;
  return backend.supports(needs);
}

bool Tester::is_supported(const Needs& needs, bool is_unusual) {
  const Support answer = support(needs);
  if (!answer) is_unusual ? skip(answer.obstacle) : report("supports", answer.obstacle);
  return static_cast<bool>(answer);
}

bool Tester::expect_error(const std::string& what, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error&) {
    return true;
  }
  report("refuses", what + " was accepted");
  return false;
}

void Tester::expect_refusal(const std::string& what, const Step& step, const std::vector<const Rows*>& rows,
                            const StepProgram& program) {
  std::vector<Table> before;
  for (const Rows* one : rows) before.push_back(read(*one, one->count));
  bool was_refused = false;
  run(step, [&](Operations& ops) { was_refused = expect_error(what, [&] { program(ops); }); });
  for (size_t i = 0; was_refused && i < rows.size(); ++i) {
    expect_same("refuses " + what + ", rows untouched", read(*rows[i], before[i].rows()), before[i]);
  }
}

void Tester::expect(const std::string& rule, const BitComparison& comparison) {
  result_.compared_rows += comparison.compared_rows();
  result_.differing_rows += comparison.mismatches().rows();
  if (comparison.mismatches().rows() > 0) report(rule, comparison.describe());
}

void Tester::expect(const std::string& rule, const ErrorComparison& comparison) {
  if (result_.limit == 0 || comparison.relative_l2() / comparison.limit() > result_.relative_l2 / result_.limit) {
    result_.relative_l2 = comparison.relative_l2();
    result_.limit = comparison.limit();
  }
  if (!comparison.passes()) report(rule, comparison.describe());
}

void Tester::expect_same(const std::string& rule, const Table& got, const Table& expected) {
  BitComparison comparison;
  for (int i = 0; i < got.rows(); ++i) comparison.add(i, got.row(i), expected.row(i));
  expect(rule, comparison);
}

void Tester::expect_close(const std::string& rule, const Table& got, const Table& expected, double limit) {
  ErrorComparison comparison(limit);
  for (int i = 0; i < got.rows(); ++i) comparison.add(i, got.row(i), expected.row(i));
  expect(rule, comparison);
}

void Tester::report(const std::string& rule, const std::string& finding) {
  result_.failures.push_back(rule + ": " + finding);
}

}  // namespace lockstep::check
