#pragma once

#include <memory>
#include <span>

#include "backend/resources.h"

namespace lockstep {

// Host memory for some rows on their way from one back end to another of its kind. Either of them may use it.
class StagedRows : public Resource {};

// Copies rows bit for bit, for a model whose layers lie on several devices. Every back end also implements this.
// No step may be outstanding, and a copy is complete on return.
class RowTransfer {
 public:
  using RowsList = std::span<Rows* const>;

  virtual ~RowTransfer() = default;

  // Has room for `capacity` rows of each. The lists below must have these kinds and widths.
  virtual std::unique_ptr<StagedRows> make_staging(RowsList like, int capacity) = 0;
  // Staged row first + i = row i of each, for i below `count`. What a list item lacks is left undefined.
  virtual void copy_out(RowsList from, int count, StagedRows& to, int first) = 0;
  // Each becomes the first `count` staged rows.
  virtual void copy_in(const StagedRows& from, int count, RowsList to) = 0;
};

}  // namespace lockstep
