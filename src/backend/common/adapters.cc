#include "backend/common/adapters.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace lockstep {

void validate(const AdapterShape& shape) {
  const std::vector<int>& parts = shape.part_rows;
  if (shape.slots < 1 || shape.rank < 1) fail("there cannot be {} adapters of rank {}", shape.slots, shape.rank);
  if (shape.inputs < 1 || parts.empty() || std::ranges::min(parts) < 1) fail("an empty matrix cannot have adapters");
  if (shape.gated && (parts.size() != 2 || parts[0] != parts[1])) {
    fail("the adapters of a gated matrix need two parts of one size");
  }
}

void require_adapter_slot(const AdapterShape& shape, int slot) {
  if (slot < 1 || slot > shape.slots) fail("there is no adapter slot {} among {}", slot, shape.slots);
}

void validate_refill(const AdapterShape& shape, int slot, std::span<const LowRankUpdate> updates) {
  require_adapter_slot(shape, slot);
  if (updates.size() != shape.part_rows.size()) {
    fail("{} updates cannot serve a matrix of {} parts", updates.size(), shape.part_rows.size());
  }
  for (size_t part = 0; part < updates.size(); ++part) {
    const LowRankUpdate& update = updates[part];
    const int64_t rank = update.rank;
    if (rank < 0 || rank > shape.rank) fail("an update of rank {} does not fit a slot of rank {}", rank, shape.rank);
    if (std::ssize(update.a) != rank * shape.inputs || std::ssize(update.b) != rank * shape.part_rows[part]) {
      fail("an update of rank {} to a matrix of {} x {} cannot have {} and {} values", rank, shape.part_rows[part],
           shape.inputs, update.a.size(), update.b.size());
    }
  }
}

int total_rows(const AdapterShape& shape) { return std::reduce(shape.part_rows.begin(), shape.part_rows.end()); }

int64_t slot_values(const AdapterShape& shape) {
  return shape.rank * (std::ssize(shape.part_rows) * shape.inputs + total_rows(shape));
}

int highest_adapter(const Step& step) {
  int highest = 0;
  for (const StepSequence& sequence : step.sequences) highest = std::max(highest, sequence.adapter);
  return highest;
}

const Adapters* adapters_to_apply(const Step& step, const Matrix& matrix, const Rows& in, int64_t rows) {
  const int highest = matrix.adapters != nullptr ? highest_adapter(step) : 0;
  if (highest == 0) return nullptr;
  const AdapterShape& shape = matrix.adapters->shape;
  require_adapter_slot(shape, highest);
  if (shape.inputs != in.width || total_rows(shape) != rows) {
    fail("adapters of {} x {} cannot serve a matrix of {} x {}", total_rows(shape), shape.inputs, rows, in.width);
  }
  if (in.count != std::ssize(step.tokens)) fail("{} rows cannot serve {} tokens", in.count, step.tokens.size());
  return matrix.adapters;
}

}  // namespace lockstep
