#pragma once

#include <cstdint>

namespace lockstep {

// Gives the rows of a matrix that its file does not hold as rows of one type: they are transposed or interleaved, or
// their codes and scales are separate tensors. Readers ask for a band at a time, so no copy of the matrix is kept.
class Repacker {
 public:
  virtual ~Repacker() = default;
  // Writes `count` rows in the type of its MatrixView. Several threads may call it at once.
  virtual void read_rows(int first, int count, uint8_t* out) const = 0;
  // The rows before `end` are no longer needed in resident memory.
  virtual void release_pages(int end) const = 0;
};

}  // namespace lockstep
