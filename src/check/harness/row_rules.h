#pragma once

// The rules for an operation in which each row stands alone.

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {

// Launches of any size are drawn from this many distinct rows, so that FP64 can follow every value of every launch.
inline constexpr int kPoolRows = 16;

// The capacity that an operation's rows usually get.
int most_rows(const Tester& tester, int widest_row);

// Makes an operation's rows, and notes what goes into them and what must come out. Launches go up to `capacity` rows.
struct RowOperation {
  struct Input {
    Rows* rows;
    Table pool;
  };
  struct Output {
    Rows* rows;
    Table expected;  // for each row of the pool
    double limit;
    std::string name;  // when there are several
  };

  RowOperation(Tester& tester, int capacity) : tester_(tester), capacity_(capacity) {}

  Rows& rows(RowsKind kind, int width) {
    return *rows_.emplace_back(tester_.backend.make_rows(kind, capacity_, width));
  }
  Rows& input(RowsKind kind, const Table& pool) {
    return *inputs.emplace_back(Input{&rows(kind, pool.width), pool}).rows;
  }
  Rows& expect(Rows& rows, const Table& expected, double limit, const char* name = "") {
    return *outputs.emplace_back(Output{&rows, expected, limit, name}).rows;
  }
  Rows& output(RowsKind kind, const Table& expected, double limit) {
    return expect(rows(kind, expected.width), expected, limit);
  }

  // Normalised rows can be read only through a GEMM, so one with random weights follows the program.
  Rows& normalized_output(int width);
  // The last expectation: the residual is `sum`, and the normalised rows its norm. `next_limit` is for that GEMM.
  void expect_residual(Rows& residual, const Table& sum, double limit, const NormWeights& norm, double next_limit);

  // The results must match the oracle's, have the same bits in a launch of any size and when it is repeated, and
  // change with their own inputs alone.
  void check(const StepProgram& body);

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  StepProgram program;
  int adapters = 0;  // row i of the pool names the slot i % (adapters + 1)

 private:
  Tester& tester_;
  int capacity_;
  std::vector<std::unique_ptr<Rows>> rows_;
  std::optional<Weights> next_weights_;
  std::unique_ptr<Matrix> next_matrix_;
  Rows* normalized_ = nullptr;
};

}  // namespace lockstep::check
