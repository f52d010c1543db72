// LoRA as two more FP32 GEMMs for each adapted part: a narrow one of the inputs, and a wide one that adds to the
// outputs.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/gemm/gemm.h"

namespace lockstep::cpu {

class CpuAdapters final : public Adapters {
 public:
  struct Update {
    int64_t first_output = 0;
    PackedMatrix a;
    PackedMatrix b;  // with the scale
  };

  explicit CpuAdapters(const AdapterShape& shape);

  static int64_t bytes_for(const AdapterShape& shape);
  void refill(int slot, std::span<const LowRankUpdate> updates, ThreadPool& pool);
  std::span<const Update> updates(int slot) const { return slots_[slot]; }

 private:
  std::vector<std::vector<Update>> slots_;  // slot 0 stays empty
};

class LoraRunner {
 public:
  LoraRunner(Processor processor, GemmRunner& gemms) : processor_(processor), gemms_(gemms) {}

  static int64_t scratch_bytes(const AdapterShape& shape, int64_t tokens);

  // Adds to each row of `out` the updates of its sequence's adapter.
  void add_updates(const Step& step, const Adapters& adapters, const FloatRows& in, const FloatRows& out);
  // Room for [gate | up], which a gated GEMM without adapters never stores.
  FloatRows ungated_rows(const FloatRows& out) { return FloatRows::in(ungated_, out.count, 2 * out.width); }
  void gate(const Gating& gating, const FloatRows& ungated, const FloatRows& out) const;

 private:
  Processor processor_;
  GemmRunner& gemms_;
  Scratch low_;
  Scratch ungated_;
};

}  // namespace lockstep::cpu
