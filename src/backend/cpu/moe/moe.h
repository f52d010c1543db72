#pragma once

#include <span>
#include <vector>

#include "backend/cpu/gemm/gemm.h"

namespace lockstep::cpu {

class CpuExperts final : public Experts {
 public:
  CpuExperts(const ExpertsSource& source, Arena& arena, ThreadPool& pool);

  void refill(const ExpertsSource& source, ThreadPool& pool);

  const ExpertShape& shape() const { return source_.shape; }
  const std::vector<float>& selection_bias() const { return source_.selection_bias; }
  int64_t hidden() const { return source_.router.cols; }
  // The routed experts and then the shared one.
  int64_t experts() const { return shape().experts + (shape().shared_width > 0 ? 1 : 0); }
  std::span<const PackedMatrix> matrices() const { return packed_; }
  // The routed experts' router, then the shared one's if it has one.
  std::span<const PackedMatrix> routers() const { return std::span(packed_).first(packed_.size() - 3 * experts()); }
  const PackedMatrix& gate(int64_t expert) const { return packed_[routers().size() + 3 * expert]; }
  const PackedMatrix& up(int64_t expert) const { return packed_[routers().size() + 3 * expert + 1]; }
  const PackedMatrix& down(int64_t expert) const { return packed_[routers().size() + 3 * expert + 2]; }

 private:
  ExpertsSource source_;              // for its shapes and biases; its data may be gone
  std::vector<PackedMatrix> packed_;  // in the order of matrices_of
};

// One of the experts that a token goes to.
struct Choice {
  int64_t expert;
  float weight;
  int64_t row;  // among the rows sorted by expert
};

// Sorts tokens by expert and runs all experts' GEMMs as one loop. Every choice has an output row of its own, and a
// token's rows are added in order of rank, so the other tokens of the step change nothing.
class MoeRunner {
 public:
  MoeRunner(Processor processor, GemmRunner& gemm_runner) : processor_(processor), gemm_runner_(gemm_runner) {}

  static int64_t scratch_bytes(const ExpertsSource& source, int64_t step_rows);

  void run(const FloatRows& in, const FloatRows& routed_by, const CpuExperts& layer, const FloatRows& out,
           bool accumulate);
  // Of the experts that the latest call used.
  OperationTime latest_cost(const CpuExperts& layer) const;
  int latest_choice(const CpuExperts& layer, int token, int rank) const;

 private:
  void route(const FloatRows& in, const CpuExperts& layer);
  void sort_by_expert(int64_t experts);
  void run_experts(const CpuExperts& layer, int64_t first, int64_t end, const FloatRows& sorted);

  Processor processor_;
  GemmRunner& gemm_runner_;
  std::vector<Choice> choices_;      // [token][rank], the shared expert last
  std::vector<int64_t> first_rows_;  // of each expert, then the end
  std::vector<Gemm> gemms_;
  Scratch logits_;
  Scratch scores_;
  Scratch sorted_;
  Scratch inner_;
};

}  // namespace lockstep::cpu
