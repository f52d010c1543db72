#pragma once

#include <memory>
#include <span>
#include <vector>

#include "check/harness/tester.h"

namespace lockstep::check {

// A random LoRA adapter of one matrix, whose updates are about as large as the matrix's own outputs.
class TestAdapter {
 public:
  // With a rank for each part.
  TestAdapter(Random& random, const AdapterShape& shape, const std::vector<int>& ranks);

  std::vector<LowRankUpdate> updates() const;
  // The oracle: adds them to the outputs of one row.
  void apply(std::span<const float> in, std::span<float> out) const;

 private:
  struct Part {
    int rows = 0;
    int rank = 0;
    float scale = 1;
    Table a;
    Table b;
  };
  std::vector<Part> parts_;
};

AdapterShape adapter_shape(const MatrixSource& source, int slots, int rank);

// Adapters on a back end: one of a usual rank, a small one that leaves a part alone, one with a rank for each part, and
// a slot that is never filled.
class TestAdapters {
 public:
  static constexpr int kSlots = 4;

  TestAdapters(Tester& tester, const MatrixSource& source, Matrix& matrix);
  // Adds to `out` the updates for a RowOperation's pool.
  void apply(const Table& pool, Table& out) const;

 private:
  std::vector<TestAdapter> filled_;
  std::unique_ptr<Adapters> resource_;
};

// What is left when the GEMM cases have run with adapters: refills, the size of the slots, and refusals.
void add_adapter_slot_cases(Cases& cases);

}  // namespace lockstep::check
