#pragma once

#include <vector>

#include "backend/cpu/runtime/cache.h"
#include "backend/cpu/runtime/resources.h"

namespace lockstep::cpu {

// Gated DeltaNet and KDA as an FP32 recurrence, one token after another at every length. A slot's state never includes
// a tentative row: the slot keeps those rows' inputs, and the next step runs the kept ones again before its own.
class DeltaRule {
 public:
  explicit DeltaRule(Processor processor) : processor_(processor), scratch_(processor.pool.threads()) {}

  static int64_t scratch_bytes(const CacheShape& shape, int64_t step_rows);

  // `gates` is read only for KDA.
  void run(const Step& step, const FloatRows& projected, const FloatRows& gates, const DeltaWeights& weights,
           const CpuCache& cache, const FloatRows& out);

 private:
  class Layer;

  // A sequence's kept rows and then its new ones.
  struct Run {
    const StepSequence* sequence;
    float* state;
    int64_t kept;
    int64_t first_prepared;

    int64_t rows() const { return kept + sequence->rows; }
    int64_t certain_rows() const { return rows() - sequence->tentative; }
  };

  Processor processor_;
  std::vector<Run> runs_;
  Scratch prepared_;
  std::vector<Scratch> scratch_;  // per thread
};

}  // namespace lockstep::cpu
