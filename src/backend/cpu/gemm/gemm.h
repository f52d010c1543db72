#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/cpu/gemm/packed_matrix.h"
#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

// out = in * matrix^T + bias. With `up`, out = gating(that, in * up^T + bias).
struct Gemm {
  const PackedMatrix* matrix = nullptr;
  const PackedMatrix* up = nullptr;
  int64_t first_token = 0;  // in the input
  FloatRows out;            // one row for each token that takes part
  bool accumulate = false;  // adds to `out`; not with `up`
  Gating gating;
  int64_t first_column = 0;  // in the input; only for weights that are not quantised
};

// One GEMM for each matrix, whose outputs follow one another in the rows of `out`.
std::vector<Gemm> side_by_side(std::span<const PackedMatrix> matrices, FloatRows out, bool accumulate = false);

// Runs GEMMs that read one input as a single parallel loop over panels and runs of tokens.
class GemmRunner {
 public:
  explicit GemmRunner(Processor processor) : processor_(processor) {}

  static int64_t scratch_bytes(int64_t tokens, int64_t width);

  void run(const FloatRows& in, std::span<const Gemm> gemms);

 private:
  // What a GEMM's two matrices read. They differ only if their orders of columns do.
  struct Operands {
    Operand matrix;
    Operand up;
  };

  Operand prepare(const FloatRows& in, bool quantize, std::span<const int32_t> column_order, Scratch& scratch) const;
  void run_reordered(const FloatRows& in, Gemm gemm);
  void run_together(const Operands& in, std::span<const Gemm> gemms);
  void run_panel(const Gemm& gemm, const Operands& in, int64_t first_token, int64_t panel) const;

  Processor processor_;
  Scratch blocks_;
  Scratch up_blocks_;
  std::vector<int64_t> first_items_;
};

// Remembers which GEMMs followed which, so that threads can fetch the next one's weights while they wait.
// A wrong guess costs only bandwidth.
class Lookahead {
 public:
  // Notes that `gemms` run now, and returns what followed them last time, or null. That lives as long as this does.
  const ReadAhead* advance(std::span<const Gemm> gemms, const ThreadPool& pool);

 private:
  struct Entry {
    ReadAhead memory;  // never changes, because workers read it at any time
    const Entry* next = nullptr;
  };

  std::unordered_map<const uint8_t*, Entry> entries_;  // by the address of the first panel
  Entry* latest_ = nullptr;
};

}  // namespace lockstep::cpu
