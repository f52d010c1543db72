#pragma once

// The rules for an operation in which each row stands alone.

#include <functional>
#include <string>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {

// Launches of any size are drawn from this many distinct rows, so that FP64 can follow every value of every launch.
inline constexpr int kPoolRows = 16;

struct RowOperation {
  struct Input {
    Rows* rows;
    Table pool;
  };
  struct Output {
    std::string name;  // when there are several
    Rows* rows;
    Table expected;  // for each row of the pool
    double limit;
  };

  std::vector<Input> inputs;
  std::vector<Output> outputs;
  StepProgram program;
};

// The capacity that an operation's rows usually get. Launches go up to the capacity.
int most_rows(const Tester& tester, int widest_row);

// Reference, row identity, repeatable and can fail.
void check_row_rules(Tester& tester, const RowOperation& operation);

}  // namespace lockstep::check
