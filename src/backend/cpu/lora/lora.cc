#include "backend/cpu/lora/lora.h"

#include "backend/common/adapters.h"

namespace lockstep::cpu {
namespace {

MatrixView view_of(std::span<const float> values, int rows, int cols, float scale = 1) {
  return {.rows = rows, .cols = cols, .data = reinterpret_cast<const uint8_t*>(values.data()), .tensor_scale = scale};
}

int64_t update_bytes(int rank, int inputs, int rows) {
  return PackedMatrix::bytes_for(view_of({}, rank, inputs)) + PackedMatrix::bytes_for(view_of({}, rows, rank));
}

// Of the narrow GEMMs' results, side by side.
int64_t low_width(const AdapterShape& shape) { return shape.rank * std::ssize(shape.part_rows); }

// Neighbouring sequences with one adapter share its GEMMs.
std::vector<StepSequence> runs_of(const Step& step) {
  std::vector<StepSequence> runs;
  for (const StepSequence& sequence : step.sequences) {
    if (!runs.empty() && runs.back().adapter == sequence.adapter) {
      runs.back().rows += sequence.rows;
    } else {
      runs.push_back(sequence);
    }
  }
  return runs;
}

FloatRows block_of(const FloatRows& rows, const StepSequence& run, int64_t first_column) {
  FloatRows block = rows.slice(run.first_row, run.rows);
  block.data += first_column;
  return block;
}

}  // namespace

CpuAdapters::CpuAdapters(const AdapterShape& shape) : Adapters(shape) {
  validate(shape);
  slots_.resize(shape.slots + 1);
}

int64_t CpuAdapters::bytes_for(const AdapterShape& shape) {
  validate(shape);
  int64_t bytes = 0;
  for (const int rows : shape.part_rows) bytes += update_bytes(shape.rank, shape.inputs, rows);
  return shape.slots * bytes;
}

void CpuAdapters::refill(int slot, std::span<const LowRankUpdate> updates, ThreadPool& pool) {
  validate_refill(shape, slot, updates);
  slots_[slot].clear();
  int64_t first_output = 0;
  for (size_t part = 0; part < updates.size(); first_output += shape.part_rows[part++]) {
    const auto& [rank, scale, a, b] = updates[part];
    if (rank == 0) continue;
    // A shared arena would keep a whole chunk for the last adapter in it.
    Arena arena(update_bytes(rank, shape.inputs, shape.part_rows[part]));
    slots_[slot].push_back({first_output, PackedMatrix(view_of(a, rank, shape.inputs), {}, arena, pool),
                            PackedMatrix(view_of(b, shape.part_rows[part], rank, scale), {}, arena, pool)});
  }
}

int64_t LoraRunner::scratch_bytes(const AdapterShape& shape, int64_t tokens) {
  return FloatRows::bytes_for(tokens, low_width(shape)) +
         (shape.gated ? FloatRows::bytes_for(tokens, total_rows(shape)) : 0);
}

void LoraRunner::add_updates(const Step& step, const Adapters& adapters, const FloatRows& in, const FloatRows& out) {
  const FloatRows low = FloatRows::in(low_, in.count, low_width(adapters.shape));
  std::vector<Gemm> narrow;
  std::vector<Gemm> wide;
  for (const StepSequence& run : runs_of(step)) {
    int64_t column = 0;
    for (const CpuAdapters::Update& update : static_cast<const CpuAdapters&>(adapters).updates(run.adapter)) {
      narrow.push_back({.matrix = &update.a, .first_token = run.first_row, .out = block_of(low, run, column)});
      wide.push_back({.matrix = &update.b,
                      .first_token = run.first_row,
                      .out = block_of(out, run, update.first_output),
                      .accumulate = true,
                      .first_column = column});
      column += update.a.rows();
    }
  }
  if (narrow.empty()) return;
  gemms_.run(in, narrow);
  gemms_.run(low, wide);
}

void LoraRunner::gate(const Gating& gating, const FloatRows& ungated, const FloatRows& out) const {
  processor_.pool.for_each(out.count, row_grain(out.width), [&](int64_t row, int) {
    processor_.kernels.gate(gating, ungated.row(row), ungated.row(row) + out.width, out.row(row), out.width);
  });
}

}  // namespace lockstep::cpu
