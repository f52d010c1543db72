#include "backend/cuda/gemm/gemv.h"

#include <algorithm>

#include "backend/cuda/gemm/native/arguments.h"

namespace lockstep::cuda {

void FusedGemv::add(GemvMatrix matrix, bool dependent, Label label) {
  if (args_.matrix_count == kMaxGemvMatrices || args_.matrices[0].tokens != matrix.tokens) gpu_.release_held();
  if (!gpu_.is_holding(this)) {
    gpu_.hold(this, [this] { launch(); });
    args_ = {.counter = gpu_.counters()};
  } else if (dependent) {
    matrix.grid_barrier = ++args_.grid_barriers;
  } else {
    const GemvMatrix& previous = args_.matrices[args_.matrix_count - 1];
    matrix.first_block = (previous.first_block + previous.plan.items) % gpu_.resident_blocks();
  }
  matrix.stamp = gpu_.next_stamp(std::move(label));
  args_.matrices[args_.matrix_count++] = matrix;
}

void FusedGemv::launch() {
  int stage_bytes = 0;
  bool has_fp8 = false;
  for (const GemvMatrix& matrix : std::span(args_.matrices, args_.matrix_count)) {
    stage_bytes = std::max(stage_bytes, matrix.plan.stage_bytes);
    has_fp8 = has_fp8 || matrix.shape.packing == Packing::kNativeFp8;
  }
  args_.memory = plan_gemv_memory(args_.matrices[0].tokens, stage_bytes, has_fp8, gpu_.features());
  gpu_.launch_stamped(has_fp8 ? fp8_gemv_kernel() : gemv_kernel(),
                      {gpu_.resident_blocks(), 1, kGemvThreads, args_.memory.shared_bytes}, args_);
}

}  // namespace lockstep::cuda
