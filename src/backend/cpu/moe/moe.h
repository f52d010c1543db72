#pragma once

#include <vector>

#include "backend/cpu/gemm/gemm.h"

namespace lockstep::cpu {

class CpuExperts final : public Experts {
 public:
  struct Expert {
    PackedMatrix gate;
    PackedMatrix up;
    PackedMatrix down;
  };

  CpuExperts(const ExpertsSource& source, Arena& arena, ThreadPool& pool);

  static int64_t bytes_for(const ExpertsSource& source);

  const ExpertShape shape;
  const std::vector<float> selection_bias;
  std::vector<PackedMatrix> routers;  // the routed experts', then the shared one's if it has one
  std::vector<Expert> experts;        // the routed ones, then the shared one
};

// Sorts tokens by expert and runs all experts' products as one loop. Every choice has an output row of its own, and a
// token's rows are added in order of rank, so the other tokens of the step change nothing.
class ExpertMixer {
 public:
  ExpertMixer(Processor processor, Multiplier& multiplier) : processor_(processor), multiplier_(multiplier) {}

  static int64_t scratch_bytes(const ExpertsSource& source, int64_t step_rows);

  void run(const FloatRows& in, const FloatRows& routed_by, const CpuExperts& layer, const FloatRows& out,
           bool accumulate);
  // Of the experts that the latest call used.
  OperationTime latest_cost(const CpuExperts& layer) const;

 private:
  struct Choice {
    int64_t expert;
    float weight;
    int64_t row;  // among the rows sorted by expert
  };

  static void keep_best(const ExpertShape& shape, const float* scores, Choice* choices);
  static void choose_by_softmax(const ExpertShape& shape, const float* logits, Choice* choices);
  static void choose_by_sigmoid(const CpuExperts& layer, const float* logits, float* scores, Choice* choices);
  static void choose(const CpuExperts& layer, const float* logits, float* scores, Choice* choices);
  void route(const FloatRows& in, const CpuExperts& layer);
  void sort_by_expert(int64_t experts);
  void run_experts(const CpuExperts& layer, int64_t first, int64_t end, const FloatRows& sorted);

  Processor processor_;
  Multiplier& multiplier_;
  std::vector<Choice> choices_;      // [token][rank], the shared expert last
  std::vector<int64_t> first_rows_;  // of each expert, then the end
  std::vector<Product> products_;
  Scratch logits_;
  Scratch scores_;
  Scratch sorted_;
  Scratch inner_;
};

}  // namespace lockstep::cpu
