#pragma once

#include "backend/cuda/products.h"

namespace lockstep::cuda {

// Launches the operations on FP32 rows: branches and residual streams.
class Streams {
 public:
  Streams(Gpu& gpu, StepRunner& runner, Products& products) : gpu_(gpu), runner_(runner), products_(products) {}

  void project_floats(const Rows& in, const Vector& matrix, Rows& out);
  void scale(Rows& rows, float factor);
  void soft_cap(Rows& rows, float cap);
  void merge_branches(Rows& branch, const Norm& norm, const Rows& other, const Norm& other_norm);
  void add_branch(const Rows& branch, const Norm& branch_norm, Rows& stream, float factor, const Norm& norm,
                  Rows& normalized);
  void gather_streams(const Rows& streams, const MixingWeights* weights, Rows& mixing, Rows& stream, const Norm& norm,
                      Rows& normalized);
  void scatter_streams(const Rows& branch, const Rows* mixing, Rows& streams);

 private:
  Gpu& gpu_;
  StepRunner& runner_;
  Products& products_;
};

}  // namespace lockstep::cuda
