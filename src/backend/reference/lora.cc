#include "backend/reference/lora.h"

#include "backend/common/adapters.h"

namespace lockstep::reference {

HostAdapters::HostAdapters(const AdapterShape& shape) : Adapters(shape) {
  validate(shape);
  slots_.resize(shape.slots + 1);
}

void HostAdapters::refill(int slot, std::span<const LowRankUpdate> updates) {
  validate_refill(shape, slot, updates);
  slots_[slot].clear();
  int first_output = 0;
  for (size_t part = 0; part < updates.size(); first_output += shape.part_rows[part++]) {
    const auto& [rank, scale, a, b] = updates[part];
    if (rank == 0) continue;
    slots_[slot].push_back(
        {first_output, scale, Table({a.begin(), a.end()}, shape.inputs), Table({b.begin(), b.end()}, rank)});
  }
}

void HostAdapters::apply(const Step& step, const Table& in, Table& out) const {
  for (const StepSequence& sequence : step.sequences) {
    for (const Update& update : slots_[sequence.adapter]) {
      std::vector<float> low(update.a.rows());
      for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
        for (int i = 0; i < update.a.rows(); ++i) low[i] = dot(update.a.row(i), in.row(row));
        for (int i = 0; i < update.b.rows(); ++i) {
          out.row(row)[update.first_output + i] += update.scale * dot(update.b.row(i), low);
        }
      }
    }
  }
}

}  // namespace lockstep::reference
