#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/row_transfer.h"

namespace lockstep::cuda {

// Rows go through pinned host memory, so no GPU ever addresses another: GeForce cards have no peer access.
// This has run between back ends on one GPU, and never between two cards.
class PinnedRowTransfer : public RowTransfer {
 public:
  // The GPU is not used before the first call.
  explicit PinnedRowTransfer(Gpu& gpu) : own_(gpu) {}

  std::unique_ptr<StagedRows> make_staging(RowsList like, int capacity) override;
  void copy_out(RowsList from, int count, StagedRows& to, int first) override;
  void copy_in(const StagedRows& from, int count, RowsList to) override;

 private:
  Gpu& own_;
};

}  // namespace lockstep::cuda
