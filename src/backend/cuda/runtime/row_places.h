#pragma once

#include <cstdint>
#include <vector>

#include "backend/step.h"

namespace lockstep::cuda {

// Where a row of the step lies in its sequence, for kernels that give each row blocks of its own.
struct alignas(16) RowPlace {
  int32_t position = 0;
  int32_t rows_before = 0;  // of its sequence, in this step
  int32_t rows_after = 0;
  int32_t slot = 0;
  int32_t first_page = 0;
};

inline std::vector<RowPlace> place_rows(const Step& step) {
  std::vector<RowPlace> places;
  for (const StepSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.rows; ++i) {
      places.push_back({sequence.position + i, i, sequence.rows - 1 - i, sequence.state_slot, sequence.first_page});
    }
  }
  return places;
}

}  // namespace lockstep::cuda
