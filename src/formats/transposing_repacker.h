#pragma once

#include <cstdint>

#include "formats/matrix_view.h"
#include "formats/repacker.h"

namespace lockstep {

// A matrix of plain floats whose rows are some of the columns of a stored one.
class TransposingRepacker final : public Repacker {
 public:
  // Row r is column first + r * step of `stored`.
  TransposingRepacker(const MatrixView& stored, int rows, int first, int step)
      : stored_(stored), rows_(rows), first_(first), step_(step) {}

  static bool takes(DType type) { return is_plain_float(type); }

  MatrixView view() const;
  void read_rows(int first, int count, uint8_t* out) const override;
  void release_pages(int end) const override;

 private:
  template <int kBytes>
  void read_values(int first, int count, uint8_t* out) const;

  MatrixView stored_;
  int rows_;
  int first_;
  int step_;
};

}  // namespace lockstep
