#pragma once

// A back end's delta layer, set up so that its bare recurrence shows: the convolution passes the current token, the
// output's norm and gate do nothing, and each input is chosen to come out of its activation as a wanted value.
// Inputs are BF16, so values are met only to that precision, and one below SiLU's minimum is mirrored.

#include <vector>

#include "check/delta/delta.h"
#include "check/harness/tester.h"

namespace lockstep::check {

class ExposedDelta {
 public:
  static constexpr int kHeadSize = 128;

  struct Scans {
    std::vector<oracle::HeadScan> served;
    std::vector<oracle::HeadScan> expected;  // in FP64, from the values that the layer really met
  };

  ExposedDelta(Tester& tester, int heads, bool per_channel);

  // Three steps: tokens that write each head's state row by row, the given ones, and tokens that read the state out.
  Scans scan(const std::vector<oracle::HeadTokens>& tokens, const std::vector<Table>& states) const;

 private:
  Table encode(const std::vector<oracle::HeadTokens>& tokens) const;
  Table serve(const Table& inputs, int position, Cache& cache) const;

  Tester& tester_;
  oracle::DeltaLayer host_;
  Vectors vectors_;
  DeltaWeights weights_;
};

}  // namespace lockstep::check
