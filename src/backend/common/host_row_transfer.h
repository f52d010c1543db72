#pragma once

#include "backend/diagnostics.h"
#include "backend/row_transfer.h"

namespace lockstep {

// For a back end whose rows of every kind are FP32, so that reading and writing them loses nothing.
class HostRowTransfer : public RowTransfer {
 public:
  explicit HostRowTransfer(Diagnostics* backend) : backend_(backend) {}

  std::unique_ptr<StagedRows> make_staging(RowsList like, int capacity) override;
  void copy_out(RowsList from, int count, StagedRows& to, int first) override;
  void copy_in(const StagedRows& from, int count, RowsList to) override;

 private:
  Diagnostics* backend_;
};

}  // namespace lockstep
