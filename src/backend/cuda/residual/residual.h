#pragma once

#include <optional>

#include "backend/cuda/gemm/fp32/arguments.h"
#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/residual/branch_arguments.h"

namespace lockstep::cuda {

// Launches the operations on FP32 rows: branches and residual streams.
class ResidualOps {
 public:
  ResidualOps(Gpu& gpu, StepRunner& runner, Gemms& gemms) : gpu_(gpu), runner_(runner), gemms_(gemms) {}

  void project_floats(const Rows& in, const Vector& matrix, Rows& out);
  void scale(Rows& rows, float factor);
  void soft_cap(Rows& rows, float cap);
  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm);
  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& residual, float factor, const Norm& norm,
                  Rows& normalized);
  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& residual, const Norm& norm,
                      Rows& normalized);
  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams);

 private:
  ResidualTarget prepare_target(const Rows& residual, const Norm& norm, Rows& normalized);
  void change_elements(Kernel<ElementArgs> kernel, const Rows& rows, float operand, const char* name);
  void launch_held();
  void launch_junction(const GatherStreamsArgs& gather);

  Gpu& gpu_;
  StepRunner& runner_;
  Gemms& gemms_;
  // A scatter of few tokens, and the GEMM of its streams, wait for the gather that they may fuse with.
  ScatterArgs held_scatter_;
  std::optional<Fp32GemmArgs> held_gemm_;
};

}  // namespace lockstep::cuda
